"""Runs the `cuda` backend's Python and C++ on runtime.cpp, which records the launches and runs no kernel."""

import collections
import ctypes
import functools
import gc
import importlib.util
import inspect
import json
from pathlib import Path
from unittest import mock

import torch

import deep_ep
from deep_ep._backends.native import loader
from deep_ep._common.signature import Signature
from tests.host import mock_torch
from tests.pool import MIB, PLATFORMS

RANKS, LOCAL_EXPERTS, TOKENS, HIDDEN, TOPK = 2, 4, 6, 256, 3
EXPERTS = RANKS * LOCAL_EXPERTS


def build(folder):
    """Builds the module with the C++ compiler and CUDA's headers. That takes a minute unless its objects are cached."""
    from wheels import compiler, variants

    variant = variants.Variant(variants.parse_targets("8.6"))
    compiler.build_module("core", variant, folder / "_core.so", Path(__file__).with_name("runtime.cpp"))
    return str(folder / "_core.so")


class Launch:
    """A kernel's launch, or some work of the caller's. `launch["name"]` is a field that runtime.cpp has recorded."""

    def __init__(self, kernel, stream, fields):
        self.kernel, self.stream, self._fields = kernel, stream, fields
        for name, address in fields.items():
            if name.startswith("&") and address:
                if allocation := mock_torch.allocation_at(address):
                    allocation.use(self, stream)
                else:
                    mock_torch.races.append(f"{name} of {self} points to no live tensor")
        self.after = stream.run(self)

    def __getitem__(self, name):
        return self._fields[name]

    def __repr__(self):
        return repr(self.kernel)

    @property
    def signature(self):
        return Signature(*(self[f"signature.{word}"] for word in range(len(Signature._fields))))

    def points_to(self, **tensors):
        """Asserts that these addresses are those of the tensors. In a name, `__` stands for a dot."""
        expected = {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()}
        assert {name: self["&" + name.replace("__", ".")] for name in tensors} == expected, self


class MockGpu:
    def __init__(self, path):
        self.module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_core", path))
        self.module.__spec__.loader.exec_module(self.module)
        mock.patch.object(loader, "core", lambda: self.module).start()
        mock_torch.install()
        self.mode, self.launches = mock_torch.OnMockGpu(), []
        self._events = collections.defaultdict(mock_torch.Event)  # The native ones, by their `cudaEvent_t`.
        self._runtime, self._listener = ctypes.CDLL(path), ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._on_launch)
        self._runtime.listen_to_launches(self._listener)

    def run(self, body, rank, arguments):
        """Runs a test, and fails if any launch or any freeing of a tensor in it was a race."""
        self.rank, self.stream = rank, mock_torch.current_stream()
        self.rows, self.per_expert, self.bad_input_rank = 5, [3, 0, 4, 1], -1  # What route kernels report.
        self.on_count = self.report_counts
        self.unreachable = []  # The next test of a window fails for the peer that is in here.
        self.take()
        with self.mode:
            body(self, **arguments)
            gc.collect()
        races, mock_torch.races[:] = list(mock_torch.races), []
        assert not races, races

    def buffer(self, **options):
        options = {"low_latency_mode": True, "backend": "cuda"} | options
        return deep_ep.Buffer(self.rank.group, 8 * MIB, 8 * MIB, **options)

    def elastic_buffer(self, **options):
        return deep_ep.ElasticBuffer(self.rank.group, num_max_tokens_per_rank=TOKENS, backend="cuda", **options)

    def batch(self):
        """Returns tokens, expert ids and weights. No kernel reads their values."""
        specs = (HIDDEN, torch.bfloat16), (TOPK, torch.int64), (TOPK, torch.float32)
        return [torch.zeros(TOKENS, width, dtype=dtype, device="cuda") for width, dtype in specs]

    def work(self, *tensors):
        """Stands for a kernel of the caller's, on the current stream, that uses these tensors."""
        fields = {f"&{index}": tensor.data_ptr() for index, tensor in enumerate(tensors)}
        return Launch("the caller's work", mock_torch.current_stream(), fields)

    def take(self, *kernels):
        """Returns the launches since the last call. If `kernels` are given, they must be exactly those."""
        launches, self.launches = self.launches, []
        assert not kernels or tuple(each.kernel for each in launches) == kernels, launches
        return launches

    def report_counts(self, launch):
        status, per_expert = ctypes.c_void_p(launch["status"]), (ctypes.c_int * LOCAL_EXPERTS)(*self.per_expert)
        request_id = ctypes.c_uint64(launch["request_id"])
        self._runtime.report_counts(status, request_id, self.rows, per_expert, LOCAL_EXPERTS, self.bad_input_rank)

    def report_failure(self, launch, cause, reporter, rank, theirs=None):
        words = ((ctypes.c_int * len(each))(*each) for each in (launch.signature, theirs or launch.signature))
        cause = int(getattr(self.module.Cause, cause))
        self._runtime.report_failure(ctypes.c_void_p(launch["failure"]), cause, reporter, rank, *words)

    def report_bad_input(self, launch, kind, row, limit, value):
        self._runtime.report_bad_input(ctypes.c_void_p(launch["status"]), kind, row, limit, value)

    def _on_launch(self, text):
        fields = json.loads(text)
        if fields["kernel"] == "probe":  # It runs on a stream of the runtime's own, and the host waits for it.
            if fields["checks"] and self.unreachable:
                self._runtime.report_failed_probe(ctypes.c_void_p(fields["status"]), self.unreachable.pop())
            return
        (stream,) = (each for each in mock_torch.streams if each.cuda_stream == fields["stream"])
        if "event" in fields:
            return getattr(self._events[fields["event"]], fields["kernel"])(stream)
        self.launches.append(launch := Launch(fields["kernel"], stream, fields))
        if launch.kernel == "route" and launch["request_id"] and not launch["resumes"]:
            self.on_count(launch)


def _run_on_rank(rank, path, module, name, arguments):
    _install(path).run(inspect.unwrap(getattr(importlib.import_module(module), name)), rank, arguments)


_install = functools.cache(MockGpu)


def on_mock_gpus(body):
    """Makes a test of a function that runs on two ranks. Its first argument is the rank's `MockGpu`."""

    @functools.wraps(body)
    def test(mock_gpu_pool, mock_gpu_module, **arguments):
        where = {"path": mock_gpu_module, "module": body.__module__, "name": body.__name__}
        mock_gpu_pool.run(_run_on_rank, RANKS, PLATFORMS["collective_cpu"], arguments=arguments, **where)

    names = ["mock_gpu_pool", "mock_gpu_module", *list(inspect.signature(body).parameters)[1:]]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    return test
