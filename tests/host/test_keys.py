"""Both forms of a plan's key tell the same arguments apart, and tensors are read alike with DLPack and without."""

import itertools

import pytest
import torch

from deep_ep._plan import keys
from tests.host.mock_gpu import EXPERTS, HIDDEN, TOKENS, on_mock_gpus

needs_dlpack = pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch has no C interface for DLPack")


def different_arguments():
    def zeros(*size, dtype=torch.bfloat16):
        return torch.zeros(size, dtype=dtype)

    types = torch.float16, torch.int16, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8, torch.int8, torch.bool
    tensors = [
        *(zeros(4, 8), zeros(8, 4), zeros(32), zeros(4, 8, 1), zeros(0, 8), zeros(8, 4).T, zeros(4, 16)[:, :8]),
        *(zeros(33)[1:].view(4, 8), torch.nn.Parameter(zeros(4, 8)), None),
        *(zeros(4, 8, dtype=dtype) for dtype in types),
    ]
    return [*(((each, None), 1) for each in tensors), ((None, zeros(4, 8)), 1), ((None, None), True), ((None, None), 2)]


@needs_dlpack
@on_mock_gpus
def test_keys(gpu):
    fastest = gpu.buffer()._normal._key_of
    assert fastest is not keys.key_of
    for key_of in (keys.key_of, fastest):
        first, again = ([key_of(*each) for each in different_arguments()] for _ in range(2))
        assert first == again and None not in first and len(set(first)) == len(first)
        with torch._C.DisableTorchFunction():
            for no_tensor in ("x", [1], torch.zeros(2).numpy(), torch.zeros(2, 2).to_sparse()):
                assert key_of((no_tensor,)) is None
        assert all(key_of((), value) is None for value in (1.0, [1], torch.tensor(1)))


@needs_dlpack
@on_mock_gpus
def test_an_older_torch_gives_the_kernels_the_same_matrices(gpu):
    buffer, (_, indices, weights) = gpu.elastic_buffer(), gpu.batch()
    x = torch.zeros(TOKENS, 3 * HIDDEN, dtype=torch.float8_e4m3fn, device="cuda")[:, HIDDEN : 2 * HIDDEN]
    scales = torch.zeros(2, TOKENS, device="cuda").T
    names = [
        f"in.{a}.{b}" for a, b in itertools.product(("rows", "scales"), ("row_bytes", "row_stride", "word_stride"))
    ]
    for tensor_type, has_dlpack in ((object, False), (torch.Tensor, True)):
        assert gpu.module.use_dlpack(tensor_type) == has_dlpack
        (rows, _), *_ = buffer.dispatch((x, scales), indices, weights, num_experts=EXPERTS, do_cpu_sync=False)
        sent = gpu.take()[-1]
        sent.points_to(in__rows=x, in__scales=scales, in__weights=weights, out__rows=rows)
        assert [sent[name] for name in names] == [HIDDEN, 3 * HIDDEN, 4, 8, 4, 4 * TOKENS]
