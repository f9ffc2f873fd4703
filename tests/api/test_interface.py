"""The names, signatures and settings that programs written for DeepEP rely on."""

import inspect
import os
import re
import subprocess
import sys

import pytest

import deep_ep
import deep_ep.utils
from deep_ep import Buffer, Config, ElasticBuffer
from deep_ep._backends.native import loader
from deep_ep._common import settings
from wheels import variants

STREAMS = "previous_event=None, async_finish=False, allocate_on_comm_stream=False"
DISPATCH = (
    "x, handle=None, num_tokens_per_rank=None, num_tokens_per_rdma_rank=None, is_token_in_rank=None, "
    "num_tokens_per_expert=None, topk_idx=None, topk_weights=None, expert_alignment=1, num_worst_tokens=0, "
    f"config=None, {STREAMS}"
)
COMBINE = f"x, handle, topk_weights=None, bias=None, config=None, {STREAMS}"
SIGNATURES = {
    "__init__": "self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=24, "
    "allow_nvlink_for_low_latency_mode=True, allow_mnnvl=False, use_fabric=False, explicitly_destroy=False, "
    "enable_shrink=False, comm=None",
    "get_dispatch_layout": f"self, topk_idx, num_experts, {STREAMS}",
    "dispatch": f"self, {DISPATCH}",
    "internode_dispatch": f"self, {DISPATCH}",
    "combine": f"self, {COMBINE}",
    "internode_combine": f"self, {COMBINE}",
    "get_local_buffer_tensor": "self, dtype, size=None, offset=0, use_rdma_buffer=False",
    "low_latency_dispatch": "self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, "
    "cumulative_local_expert_recv_stats=None, dispatch_wait_recv_cost_stats=None, use_fp8=True, round_scale=False, "
    "use_ue8m0=False, async_finish=False, return_recv_hook=False",
    "low_latency_combine": "self, x, topk_idx, topk_weights, handle, use_logfmt=False, zero_copy=False, "
    "async_finish=False, return_recv_hook=False, out=None, combine_wait_recv_cost_stats=None",
    "clean_low_latency_buffer": "self, num_max_dispatch_tokens_per_rank, hidden, num_experts",
    "get_next_low_latency_combine_buffer": "self, handle",
    "low_latency_update_mask_buffer": "self, rank_to_mask, mask=False",
    "low_latency_query_mask_buffer": "self, mask_status",
    "low_latency_clean_mask_buffer": "self",
    "get_low_latency_rdma_size_hint": "num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts",
    "get_dispatch_config": "num_ranks",
    "get_combine_config": "num_ranks",
    "set_num_sms": "new_num_sms",
    "capture": "",
    "is_sm90_compiled": "",
    "get_comm_stream": "self",
    "destroy": "self",
}


ELASTIC_STREAMS = (
    "num_sms=0, num_qps=0, previous_event=None, previous_event_before_epilogue=None, async_with_compute_stream=False, "
    "allocate_on_comm_stream=False"
)
ELASTIC_SIGNATURES = {
    "__init__": "self, group, num_bytes=None, num_cpu_bytes=0, num_max_tokens_per_rank=0, hidden=0, num_topk=0, "
    "use_fp8_dispatch=False, deterministic=False, allow_hybrid_mode=True, allow_multiple_reduction=True, "
    "prefer_overlap_with_compute=True, sl_idx=3, num_allocated_qps=0, num_cpu_timeout_secs=300, "
    "num_gpu_timeout_secs=100, explicitly_destroy=False",
    "dispatch": "self, x, topk_idx=None, topk_weights=None, cumulative_local_expert_recv_stats=None, num_experts=None, "
    f"num_max_tokens_per_rank=None, expert_alignment=None, {ELASTIC_STREAMS}, handle=None, do_handle_copy=True, "
    "do_cpu_sync=None, do_expand=False, do_zero_padding=False, use_tma_aligned_col_major_sf=False",
    "combine": f"self, x, handle, topk_weights=None, bias=None, {ELASTIC_STREAMS}",
    "get_buffer_size_hint": "group, num_max_tokens_per_rank, hidden, num_topk=0, use_fp8_dispatch=False, "
    "allow_hybrid_mode=True, allow_multiple_reduction=True",
    "get_theoretical_num_sms": "self, num_experts, num_topk, num_scaleout_topk=0, rdma_gbs=0, nvlink_gbs=0, "
    "sm_read_gbs=200, sm_write_gbs=50",
    "get_theoretical_num_qps": "self, num_sms",
    "barrier": "self, use_comm_stream=True, with_cpu_sync=False, sequential=True",
    "capture": "",
    **dict.fromkeys(("get_comm_stream", "destroy", "get_physical_domain_size", "get_logical_domain_size"), "self"),
}
TABLES = {Buffer: SIGNATURES, ElasticBuffer: ELASTIC_SIGNATURES}


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner, table in TABLES.items() for name in table])
def test_signature(owner, name):
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    positional = [str(p.replace(annotation=p.empty)) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert ", ".join(positional) == TABLES[owner][name]


def test_events_are_importable_from_both_places():
    assert (deep_ep.utils.EventHandle, deep_ep.utils.EventOverlap) == (deep_ep.EventHandle, deep_ep.EventOverlap)


def test_set_num_sms_feeds_the_default_configs(monkeypatch):
    assert Buffer.num_sms == 20
    monkeypatch.setattr(Buffer, "num_sms", 20)
    Buffer.set_num_sms(12)
    assert Buffer.num_sms == Buffer.get_dispatch_config(3).num_sms == Buffer.get_combine_config(160).num_sms == 12


def test_config_takes_deepep_arguments():
    config = Config(24, 8, 512, num_max_rdma_chunked_send_tokens=16, num_max_rdma_chunked_recv_tokens=128)
    assert {config: 1}[config] and config and (config.num_sms, config.num_max_nvl_chunked_recv_tokens) == (24, 512)


def test_is_sm90_compiled_follows_the_build():
    newest = max(int(number) for number in re.findall(r"\d+", loader.core().architectures))
    assert Buffer.is_sm90_compiled() is (newest >= 90 and variants.from_environment(os.environ).sm90_features)


def test_size_hints():
    config = Config()
    assert 8 << 20 <= config.get_nvl_buffer_size_hint(14336, 8) <= 64 << 20
    assert config.get_nvl_buffer_size_hint(131072, 4096) >= 4096 * 16384
    assert [config.get_rdma_buffer_size_hint(14336, ranks) > 0 for ranks in (1, 8, 16)] == [False, False, True]


def test_the_low_latency_hint_grows_with_tokens_and_not_with_experts():
    hint = Buffer.get_low_latency_rdma_size_hint
    assert hint(128, 7168, 8, 256) == hint(128, 7168, 8, 2048) <= 190e6 < hint(256, 7168, 8, 256)


def test_import_touches_no_gpu_and_starts_no_thread():
    program = """
import os, sys, torch

def forbidden(*arguments):
    raise SystemExit("import made a CUDA call")

for name in ("is_available", "device_count", "current_device", "init", "_lazy_init"):
    setattr(torch.cuda, name, forbidden)
threads = os.listdir("/proc/self/task")
import deep_ep
deep_ep.Buffer.set_num_sms(8)
assert os.listdir("/proc/self/task") == threads
assert "deep_ep._core" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("text", "name"), [("", "auto"), (" Collective\r", "collective"), ("CUDA", "cuda")])
def test_backend_variable_as_people_type_it(monkeypatch, text, name):
    monkeypatch.setenv("DEEP_EP_BACKEND", text)
    assert (settings.backend(None), settings.backend("nvshmem")) == (name, "nvshmem")


@pytest.mark.parametrize(("text", "seconds"), [("", 300), (" 2.5 ", 2.5), ("1e3", 1000)])
def test_timeout_variable_as_people_type_it(monkeypatch, text, seconds):
    monkeypatch.setenv("DEEP_EP_TIMEOUT", text)
    assert (settings.timeout(None), settings.timeout(7)) == (seconds, 7)


@pytest.mark.parametrize("text", ["5m", "1,500", "-1", "0", "nan", "inf"])
def test_unusable_timeout_names_the_variable(monkeypatch, text):
    monkeypatch.setenv("DEEP_EP_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"DEEP_EP_TIMEOUT is '{text}'.*seconds"):
        settings.timeout(None)
