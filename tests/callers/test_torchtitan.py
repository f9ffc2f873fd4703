"""torchtitan's own operators for `HybridEPBuffer`, forward and backward, against one process."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from tests.nn import balanced
from tests.pool import on_ranks

try:
    SOURCE = importlib.metadata.distribution("torchtitan").locate_file("torchtitan/distributed/deepep/hybridep.py")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs torchtitan, which `nox -s tests` installs", allow_module_level=True)
pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="its handle needs a later torch")


@functools.cache
def load_hybridep():
    """Loads that one module. It registers its operators only for CUDA, so this gives the CPU the same functions."""
    module = sys.modules["hybridep"] = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("hybridep", SOURCE)
    )
    opaque = importlib.import_module("torch._library.opaque_object")
    if not hasattr(opaque, "CustomClassBase"):  # torch 2.13 has that class under an earlier name.
        opaque.CustomClassBase = opaque.OpaqueBase
    module.__spec__.loader.exec_module(module)
    for operator in (module._dispatch_impl, module._combine_impl, module._dispatch_bwd_impl, module._combine_bwd_impl):
        operator.register_kernel("cpu")(operator._init_fn)
    return module


@pytest.mark.parametrize("capacity_factor", [None, 1.0, 0.05])
@on_ranks(2, exactly=True)
def test_a_layer(rank, capacity_factor):
    titan, weights, local = load_hybridep(), balanced.whole_weights(rank.device), balanced.EXPERTS // rank.size
    experts = balanced.Stacked(*(balanced.own_part(each, rank.group) for each in weights))
    titan._buffer = titan._over_budget = None
    with mock.patch.dict(os.environ, DEEP_EP_BACKEND=rank.backend):
        titan.get_buffer(rank.group, balanced.HIDDEN, balanced.TOKENS, local)

    def layer(x, indices, scores):
        options = {"non_blocking_expert_capacity_factor": capacity_factor, "pad_multiple": 4}
        rows, counts, state = titan.dispatch_tokens(x, indices, scores, local, balanced.EXPERTS, rank.group, **options)
        used = int(counts.sum())
        return titan.combine_tokens(torch.cat([experts(rows[:used], counts), rows[used:]]), state, pad_multiple=4)

    def batch_of(source):
        x, _, scores = balanced.batch(rank, source)
        return x, x.topk(balanced.TOPK).indices, scores  # torchtitan has no -1.

    actual = balanced.step(experts, *batch_of(rank.index), layer)
    assert bool(titan.check_hybridep_over_budget()) == (capacity_factor == 0.05)
    if capacity_factor != 0.05:
        balanced.assert_close(actual, balanced.expected_step(rank, weights, batch_of))
    titan._buffer = None
