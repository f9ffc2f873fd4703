"""The private names of torch that this package uses, but for those of modules, state dicts and DTensor in `nn`.

Most of them are faster forms of public calls, the ones that torch's own compiler generates. A low-latency call has only
a few microseconds of host time, and `torch.empty` or `torch.cuda.current_stream` alone would use them up.

The others let the package work with torch's compiler, profiler, autograd, DDP and FSDP.

Any release of torch may drop a private name. So each is looked up when it is first used, and a public call takes its
place if it is missing. Where there is none, only the feature that needs the name is lost. Write
`torch_private.name(...)`: importing the name itself would look it up at once.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

Function = TypeVar("Function", bound=Callable[..., Any])

current_device: Callable[[], int]
current_raw_stream: Callable[[int], int]  # The `cudaStream_t` of a GPU's current stream.
new_event: Callable[[], torch.cuda.Event]
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # Size, stride and dtype.
keep_gpu_busy: Callable[[int], None]  # For this many clock cycles.
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[object]]
without_function_modes: Callable[[], contextlib.AbstractContextManager[object]]
show_to_profiler: Callable[[bool], object]  # Whether torch's profiler sees the operations of this thread.
norm_of_each: Callable[..., list[torch.Tensor]]  # Tensors, the order of the norm, and `dtype=`.
multiply_each: Callable[[list[torch.Tensor], torch.Tensor], object]  # In place.
view_as_new_tensor: Callable[[torch.Tensor, tuple[int, ...]], torch.Tensor]  # Autograd does not take it for a view.
backward_keeps_graph: Callable[[], bool]  # Whether the backward pass that is running has `retain_graph`.
backward_pass_id: Callable[[], int]  # That of the backward pass that is running, or -1.
ddp_in_forward: Callable[[], torch.nn.parallel.DistributedDataParallel | None]

# The inductor of torch 2.5 converts all tensors of an operator with side effects to one dtype.
COMPILES_SIDE_EFFECTS = torch.__version__ >= "2.6"
FSDP_MARK = "_is_fsdp_managed_module"  # The attribute that FSDP sets on the modules that it manages.
FSDP1_CHILD = "_fsdp_wrapped_module"
# The attributes through which a module runs a function that is bound to that very module, as after `torch.compile`.
OWN_FORWARD_NAMES = ("forward", "_compiled_call_impl")
# What DDP, `torch.compile`, `checkpoint_wrapper` and FSDP1 add to the path of the module that they wrap.
WRAPPER_NAMES = ("module", "_orig_mod", "_checkpoint_wrapped_module", FSDP1_CHILD)

# For each of the functions above: where torch keeps it, and what to call instead.
_NAMES: dict[str, tuple[str, Callable[..., Any]]] = {
    "current_device": ("_C._cuda_getDevice", lambda: torch.cuda.current_device()),
    "current_raw_stream": ("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream),
    "new_event": ("_C._CudaEventBase", lambda: torch.cuda.Event()),
    "empty_on_current_gpu": (
        "_C._dynamo.guards._empty_strided_cuda",
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda"),
    ),
    # There is no public form. Without it, the GPU times of `deep-ep bench` include the host's time to launch.
    "keep_gpu_busy": ("cuda._sleep", lambda cycles: None),
    # There are no public forms of these two either. Without them, the caller's modes see our own operations.
    "without_dispatch_modes": ("utils._python_dispatch._disable_current_modes", contextlib.nullcontext),
    "without_function_modes": ("_C.DisableTorchFunction", contextlib.nullcontext),
    # Without this, torch's profiler records gloo transfers, which is safe only if they all end before it does.
    "show_to_profiler": ("autograd._enable_record_function", lambda shown: None),
    "norm_of_each": (
        "_foreach_norm",
        lambda tensors, order, dtype: [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors],
    ),
    "multiply_each": ("_foreach_mul_", lambda tensors, factor: [each.mul_(factor) for each in tensors]),
    "view_as_new_tensor": ("ops.aten._unsafe_view", lambda tensor, shape: tensor.view(shape).clone()),
    # Without this, a handle that was saved under `save_on_cpu` is freed with the loss, and not by the backward pass.
    "backward_keeps_graph": ("_C._autograd._get_current_graph_task_keep_graph", lambda: True),
    # Without this, a recomputation may raise `MaxRowsError`.
    "backward_pass_id": ("_C._current_graph_task_id", lambda: -1),
    # Without this, DDP is refused only while it is being constructed.
    "ddp_in_forward": ("nn.parallel.DistributedDataParallel._get_active_ddp_module", lambda: None),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, function = _NAMES[name]
    with contextlib.suppress(AttributeError):
        function = operator.attrgetter(path)(torch)
    globals()[name] = function  # Later uses find it here, and do not call this function.
    return function


@contextlib.contextmanager
def outside_torch_modes() -> Iterator[None]:
    """Hides the body from the caller's modes, such as selective checkpointing, fake tensors or a default device.

    It is for bookkeeping that is no part of the caller's computation, and that a mode must not record or replace.
    """
    this_module = sys.modules[__name__]  # Only an attribute of the module is looked up on first use.
    with this_module.without_dispatch_modes(), this_module.without_function_modes():
        yield


def never_compiled(function: Function) -> Function:
    """Makes `torch.compile` break its graph at `function`, and run it and all that it calls as ordinary Python.

    `torch.compiler.disable` does the same, but importing it takes a second, and it adds microseconds to every call.
    """
    try:
        frames: Any = operator.attrgetter("_C._dynamo.eval_frame")(torch)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        function = _disabled_once_needed(function)
    vars(function)["_torchdynamo_disable"] = True  # Keeps dynamo from tracing into it from a compiled caller.
    return function


def _disabled_once_needed(function: Function) -> Function:
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules:  # Then nothing can be compiling.
            return function(*arguments, **keywords)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*arguments, **keywords)

    return cast(Function, call)


def carries_cpu_tensors(group: dist.ProcessGroup) -> bool:
    """Whether the group has a backend for the CPU, such as gloo."""
    try:
        devices = group._device_types
    except AttributeError:
        return "cpu:" in dist.get_backend_config(group)
    if devices:
        return torch.device("cpu") in devices
    # A group without backends is a stand-in written in Python, which forwards its calls to a real group.
    for value in getattr(group, "__dict__", {}).values():
        if isinstance(value, dist.ProcessGroup):
            return carries_cpu_tensors(value)
    return not torch.cuda.is_available() or "gloo" in group.name().lower()


def keep_in_order_when_compiled(overload: object) -> None:
    """Tells `torch.compile` that an operator has side effects, so that it neither drops nor reorders its calls."""
    if not COMPILES_SIDE_EFFECTS:
        return
    with contextlib.suppress(ImportError, AttributeError):
        effects = importlib.import_module("torch._higher_order_ops.effects")
        effects._register_effectful_op(overload, effects._EffectType.ORDERED)


def may_be_compiling_a_checkpoint() -> bool:
    """Whether `torch.compile` is tracing a subgraph, as it does in `torch.utils.checkpoint`. True if it cannot tell."""
    try:
        translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return translator.output.current_tracer.parent is not None
    except (AttributeError, KeyError):
        return True


# Dynamo then calls the function while it traces. `torch.compiler.assume_constant_result` would import all of dynamo.
vars(may_be_compiling_a_checkpoint)["_dynamo_marked_constant"] = True


def _saved_tensor_hooks() -> tuple[object, object] | None:
    """The active pair of hooks on saved tensors. If torch cannot tell, it is a pair of which nothing is known."""
    try:
        return operator.attrgetter("_C._autograd._top_saved_tensors_default_hooks")(torch)(True)
    except (AttributeError, TypeError):
        return None, None


def saved_tensors_have_hooks() -> bool:
    """Whether any hooks on saved tensors are active. True if torch cannot tell."""
    return _saved_tensor_hooks() is not None


def saved_tensors_may_be_copied() -> bool:
    """Whether hooks on saved tensors, such as those of `save_on_cpu`, are active. True if torch cannot tell."""
    hooks = _saved_tensor_hooks()
    # Recomputation also uses such hooks, but it makes its tensors again and copies none.
    return hooks is not None and getattr(hooks[1], "__module__", None) != "torch.utils.checkpoint"


def caches_parametrizations() -> bool:
    """Whether `torch.nn.utils.parametrize.cached` is active."""
    return bool(vars(torch.nn.utils.parametrize).get("_cache_enabled"))


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows whenever the tensor is changed in place. An inference tensor has none."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def autograd_node_in_forward() -> object | None:
    """The `ctx` of the innermost `autograd.Function` whose forward is running. A compiled graph runs as one of those.

    torch has no call for this, so it is read from the stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        ctx = frame.f_locals.get("ctx") if frame.f_code.co_varnames[:1] == ("ctx",) else None
        if isinstance(ctx, torch.autograd.function.FunctionCtx):
            return ctx
    return None


def make_ddp_ignore(model: torch.nn.Module, names: list[str]) -> None:
    """Adds to the parameters and buffers that DDP leaves alone when it wraps `model`."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    setattr(model, attribute, list(dict.fromkeys([*getattr(model, attribute, ()), *names])))


def _composable_states() -> Any:
    """Maps each module that `fully_shard` has wrapped to its state. It is empty until torch loads that code."""
    return getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})


def is_fsdp_wrapper(module: torch.nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 gathers parameters when this very module is called."""
    return module in _composable_states() or FSDP1_CHILD in module._modules


def count_composable_wrappers() -> int:
    """A number that grows whenever `fully_shard` wraps a module."""
    return len(_composable_states())


def fsdp2_ranks_for(modules: Collection[torch.nn.Module]) -> set[int]:
    """The ranks over which FSDP2 shards or replicates any parameter that one of these modules holds directly."""
    managed, meshes = {module for module in modules if hasattr(module, FSDP_MARK)}, {}
    for entry in list(_composable_states().values()) if managed else ():
        state: Any = entry() if isinstance(entry, weakref.ref) else entry
        with contextlib.suppress(AttributeError):  # It is the state of another wrapper, or has no parameters.
            for each in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                for parameter in each.fsdp_params:
                    if not managed.isdisjoint([parameter._module_info.module, *parameter._module_info.shared_modules]):
                        meshes[id(parameter.mesh_info.mesh)] = parameter.mesh_info.mesh
    return {rank for mesh in meshes.values() for rank in mesh.mesh.flatten().tolist()}


def fsdp2_ranks_around(module: torch.nn.Module) -> set[int]:
    """The ranks over which FSDP2 shards or replicates the other parameters of any model that contains this module."""
    outer = [each for each in list(_composable_states()) if module in each.modules()]
    return fsdp2_ranks_for({inner for each in outer for inner in each.modules()})


def fsdp1_modules_and_groups(wrapper: Any) -> tuple[set[torch.nn.Module], list[dist.ProcessGroup]]:
    """For an FSDP1 wrapper, the modules whose parameters it manages, and its groups. For anything else, nothing."""
    try:
        modules = {info.module for info in vars(wrapper)["_handle"].flat_param._param_infos}
        groups = [wrapper.process_group, vars(wrapper).get("_inter_node_pg")]
    except (AttributeError, KeyError):
        return set(), []
    return modules, [group for group in groups if group is not None]
