"""The tests that `pytest --gpu -m quick` runs. They cover every kernel and every backend within four minutes."""

PLATFORMS = ("collective_gpu", "native", "native_host", "nvshmem_2x2")

TESTS = {
    "gpu/test_tour.py": ["test_every_kernel", "test_every_type_of_every_kernel"],
    "api/test_normal.py": [
        "test_ranks_without_tokens",
        "test_a_batch_may_be_far_larger_or_smaller_than_the_last",
        "test_fp8_with_scales",
        "test_3000_tokens_stream_through_8_mib",
        "test_num_worst_tokens",
    ],
    "api/test_elastic.py": [
        "test_shapes_may_change_from_call_to_call",
        "test_combine_follows_the_metadata_as_the_caller_left_it",
        "test_every_combination_of_stream_arguments",
    ],
    "api/test_low_latency.py": ["test_shapes", "test_out_zero_copy_and_logfmt"],
    "api/test_hooks.py": ["test_two_open_calls_with_hooks_in_either_order", "test_async_finish"],
    "api/test_streams.py": ["test_every_combination_of_stream_arguments"],
    "api/test_memory.py": ["test_destroy_is_repeatable_and_final"],
    "api/test_nn.py": ["test_outputs_and_gradients", "test_a_combine_applies_weights"],
    "nn/test_balanced_max_rows.py": [
        "test_the_bound_is_for_the_balanced_rows",
        "test_a_graph_replays_with_other_hot_experts",
    ],
    "faults/test_masks.py": ["test_a_masked_rank_is_skipped_and_can_rejoin"],
    "faults/test_peers.py": ["test_absent_peers_are_named"],
    "gpu/test_graphs.py": ["test_graphs_replay_on_new_input_in_any_order"],
    "gpu/test_low_latency.py": ["test_graphs_of_different_capacities_replay_in_any_order"],
    "gpu/test_rings.py": ["test_one_slot"],
    "tracing/test_records.py": ["test_every_field_of_every_call"],
}
