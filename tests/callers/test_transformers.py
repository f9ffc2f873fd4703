"""transformers' MoE models run, train and are saved with `ep_implementation="deep_ep"` as they are in one process."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep.nn
from tests.nn.models import full
from tests.pool import PLATFORMS, Pool
from tests.tracing.reports import findings

transformers = pytest.importorskip("transformers", minversion="5.23")
pytest.importorskip("accelerate")
# transformers puts a model on the GPU whenever torch was built for one.
DEVICE, PLATFORM, BACKEND = (
    ("cuda", "native", "cpu:gloo,cuda:nccl") if torch.version.cuda else ("cpu", "collective_cpu", "gloo")
)
pytestmark = [pytest.mark.gpu] * (DEVICE == "cuda")

RANKS, VOCABULARY = 4, 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "eos_token_id": None,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}


@pytest.fixture(scope="module")
def on_all_ranks():
    def environment_of(rank):
        return {"LOCAL_RANK": str(rank % max(torch.cuda.device_count(), 1))}

    with Pool(RANKS, environment_of, BACKEND) as pool:  # transformers makes its meshes of the whole job.
        yield lambda body, **arguments: pool.run(body, RANKS, PLATFORMS[PLATFORM], **arguments)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family, sizes in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
    return folder


def load_whole(path, **options):
    # With use_kernels, transformers would download kernels for a GPU.
    model = transformers.AutoModelForCausalLM.from_pretrained(path, use_kernels=False, **options).train()
    return model if "distributed_config" in options else model.to(DEVICE)


def load(path, tp_size=1, ep_size=RANKS, use_fp8_dispatch=False, spare_slots=0, **options):
    deep_ep.nn.register_transformers(use_fp8_dispatch=use_fp8_dispatch, spare_slots=spare_slots, min_rows=1)
    config = transformers.distributed.DistributedConfig(
        tp_size=tp_size, fsdp_size=RANKS // tp_size, ep_size=ep_size, ep_implementation="deep_ep"
    )
    return load_whole(path, distributed_config=config, **options)


def batches(count, tokens=7, seed=0):
    """An odd number of tokens gives the two ranks that share a batch unequal shares."""
    return torch.randint(VOCABULARY, (count, 1, tokens), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def backward(model, tokens):
    logits = full(model(tokens, use_cache=False).logits)
    logits.log_softmax(-1).gather(-1, tokens.roll(-1, -1)[..., None]).mean().neg().backward()
    return logits


def named(model, of):
    return {name: full(of(each)) for name, each in model.named_parameters() if each.requires_grad}


def assert_same_step(rank, model, whole, tokens):
    """`tokens` has one batch for each group of ranks that shares one."""
    ours = rank.index * len(tokens) // RANKS
    actual, expected = backward(model, tokens[ours]), backward(whole, tokens.flatten(0, 1))
    torch.testing.assert_close(actual, expected[ours][None], rtol=2e-5, atol=2e-5)
    gradients = [named(each, lambda parameter: parameter.grad) for each in (model, whole)]
    torch.testing.assert_close(*gradients, rtol=2e-5, atol=2e-5)


def train_and_save(rank, path, out, tp_size, ep_size):
    model, whole = load(path, tp_size, ep_size), load_whole(path)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, whole)]
    with deep_ep.trace(out / "traces" / str(rank.index // ep_size)):
        for seed in range(2):
            assert_same_step(rank, model, whole, batches(RANKS // tp_size, seed=seed))
            norm = deep_ep.nn.clip_grad_norm_(model, 0.5)
            torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5))
            assert norm > 0.5
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    model.save_pretrained(out / "trained")
    dist.barrier()
    torch.testing.assert_close(load_whole(out / "trained").state_dict(), whole.state_dict(), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "tp_size", "ep_size"),
    [*((f, tp, 4) for f in FAMILIES for tp in (1, 2)), ("mixtral", 1, 2), ("mixtral", 2, 2)],
)
def test_training_and_saving(on_all_ranks, saved, tmp_path, family, tp_size, ep_size):
    on_all_ranks(train_and_save, path=saved / family, out=tmp_path, tp_size=tp_size, ep_size=ep_size)
    dispatches = findings(tmp_path / "traces" / "0")["operations"]["expanded dispatch"]
    assert dispatches["calls"] == 4 and sum(dispatches["tokens"].values()) == 7 * ep_size // tp_size


def train_on_few_tokens(rank, path, tp_size, experts):
    model, whole = load(path, tp_size, experts_implementation=experts), load_whole(path)
    assert_same_step(rank, model, whole, torch.ones(RANKS // tp_size, 1, 1, dtype=torch.long, device=DEVICE))


@pytest.mark.parametrize(("tp_size", "experts"), [(1, "grouped_mm"), (1, "eager"), (2, "grouped_mm")])
def test_ranks_without_rows_or_tokens(on_all_ranks, saved, tp_size, experts):
    on_all_ranks(train_on_few_tokens, path=saved / "mixtral", tp_size=tp_size, experts=experts)


def train_with_frozen_experts_and_recomputation(rank, path):
    model, whole = load(path), load_whole(path)
    for each in (model, whole):
        each.model.layers[0].mlp.experts.requires_grad_(False)
    model.gradient_checkpointing_enable()
    assert_same_step(rank, model, whole, batches(RANKS))
    assert all(each.grad is None for each in model.model.layers[0].mlp.experts.parameters())


def test_frozen_experts_and_recomputation(on_all_ranks, saved):
    on_all_ranks(train_with_frozen_experts_and_recomputation, path=saved / "mixtral")


def train_with_spare_slots(rank, path, out, tp_size, experts):
    model, whole = load(path, tp_size, spare_slots=2, experts_implementation=experts), load_whole(path)
    tokens = batches(RANKS // tp_size) % 2  # Few different tokens make a few experts hot.
    with deep_ep.trace(out):
        assert_same_step(rank, model, whole, tokens)
        model.gradient_checkpointing_enable()
        assert_same_step(rank, model, whole, tokens)


@pytest.mark.parametrize(
    ("family", "tp_size", "experts"),
    [("mixtral", 1, "grouped_mm"), ("qwen3_moe", 2, "eager"), ("deepseek_v3", 1, "batched_mm")],
)
def test_spare_slots(on_all_ranks, saved, tmp_path, family, tp_size, experts):
    on_all_ranks(train_with_spare_slots, path=saved / family, out=tmp_path, tp_size=tp_size, experts=experts)
    first, second = findings(tmp_path)["balancing"]
    assert all(not each["is_estimate"] and each["after"] < each["before"] for each in (first, second))


def run_compiled(rank, path):
    model, whole = load(path, dtype=torch.bfloat16), load(path, dtype=torch.bfloat16)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    tokens = torch.ones(1, 2, dtype=torch.long, device=DEVICE)
    torch.testing.assert_close(backward(model, tokens), backward(whole, tokens))
    torch.testing.assert_close(*(named(each, lambda parameter: parameter.grad) for each in (model, whole)))


def test_compiled_layers_and_ranks_without_rows(on_all_ranks, saved):
    on_all_ranks(run_compiled, path=saved / "mixtral")


def generate(rank, path):
    prompt, options = batches(RANKS, 2 + rank.index)[rank.index], {"max_new_tokens": 1 + rank.index, "do_sample": False}
    actual = load(path).eval().generate(prompt, synced_gpus=True, **options)
    assert (
        actual[:, : prompt.size(1) + 1 + rank.index].tolist()
        == load_whole(path).eval().generate(prompt, synced_gpus=False, **options).tolist()
    )


def test_ranks_generate_texts_of_different_lengths(on_all_ranks, saved):
    on_all_ranks(generate, path=saved / "mixtral")


def step_in_fp8(rank, path, out):
    model = load(path, use_fp8_dispatch=True, dtype=torch.bfloat16)
    with deep_ep.trace(out):
        backward(model, batches(RANKS)[rank.index])
    assert all(each.dtype == torch.bfloat16 and each.any() for each in named(model, lambda each: each.grad).values())


def test_the_options_reach_the_layers(on_all_ranks, saved, tmp_path):
    on_all_ranks(step_in_fp8, path=saved / "mixtral", out=tmp_path)
    operations = findings(tmp_path)["operations"]
    forward, backward = (operations[f"{kind}expanded dispatch"]["sent_bytes"]["0"] for kind in ("", "cached "))
    assert sum(forward) / sum(backward) == (128 + 4) / 256


def step_in_fp16(rank, path):
    model, whole, tokens = load(path, dtype=torch.float16), load_whole(path), batches(RANKS)
    with pytest.warns(UserWarning, match="too small by a factor of fsdp_size"):
        backward(model, tokens[rank.index])
    backward(whole, tokens.flatten(0, 1))
    ours, right = (full(each.model.layers[0].mlp.experts.down_proj.grad).float().norm() for each in (model, whole))
    factor = float(right / ours)
    assert factor == pytest.approx(RANKS, rel=0.1), "torch has fixed this, so the warning needs a last version"


def test_a_warning_of_the_wrong_gradients_in_fp16(on_all_ranks, saved):
    on_all_ranks(step_in_fp16, path=saved / "mixtral")


def test_mistakes():
    with pytest.raises(ValueError, match="backend is 'fast'"):
        deep_ep.nn.register_transformers(backend="fast")
    old = {"transformers": mock.Mock(__version__="5.22.2"), "transformers.distributed.expert_parallel": None}
    with mock.patch.dict(sys.modules, old), pytest.raises(ImportError, match=r"5\.22\.2 has no hook.*5\.23 or later"):
        deep_ep.nn.register_transformers()
