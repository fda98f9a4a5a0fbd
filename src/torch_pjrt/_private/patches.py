"""Every change that this package makes to torch's Python code. A test checks docs/differences.md against the table.

Each covers a place where torch has no registration point, or assumes that "xla" is torch_xla. It changes what happens
for xla tensors only. It waits until its module is imported, and warns if it no longer finds its target.
"""

import fnmatch
import functools
import sys
import warnings
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch  # noqa: F401 (TorchScript compiles a wrapped function's source with this module's globals)
import wrapt

TARGETS = """
    torch:_TorchCompileInductorWrapper.__call__
    torch:_TorchCompileWrapper.__init__
    torch:Tensor.__deepcopy__
    torch:Tensor.__dlpack__
    torch:Tensor.__dlpack_device__
    torch:Tensor._reduce_ex_internal
    torch:Tensor.type
    torch:UntypedStorage.__new__
    torch:UntypedStorage.byteswap
    torch:UntypedStorage.resize_
    torch._C:_accelerator_*
    torch._C:_get_accelerator
    torch._C:_set_float32_matmul_precision
    torch._C:_set_fp32_precision_setter
    torch._higher_order_ops.associative_scan:associative_scan
    torch._subclasses.fake_tensor:_is_indexed_device_type
    torch._subclasses.fake_tensor:FakeTensor.__new__
    torch._utils:_get_restore_location
    torch.amp:GradScaler.step
    torch.autograd:_engine_run_backward
    torch.autograd.graph:_engine_run_backward
    torch.autograd.profiler:profile.__exit__
    torch.autograd.profiler:profile._parse_kineto_results
    torch.autograd.profiler:profile._start_trace
    torch.autograd.profiler:profile.export_chrome_trace
    torch.cuda.amp.common:find_spec
    torch.distributed:BackendConfig.__init__
    torch.distributed.checkpoint.filesystem:_OverlappingCpuLoader.__init__
    torch.distributed.checkpoint.state_dict_saver:_save_state_dict
    torch.distributed.device_mesh:DeviceMesh.__init__
    torch.distributed.device_mesh:DeviceMesh._setup_world_group_and_device
    torch.distributed.fsdp._fully_shard._fsdp_init:init_device_mesh
    torch.distributed.tensor._api:distribute_module
    torch.distributed.tensor._api:distribute_tensor
    torch.distributed.tensor._random:_PhiloxState.__init__
    torch.distributed.tensor._random:_PhiloxState.state
    torch.distributed.tensor._random:OffsetBasedRNGTracker._get_device_state
    torch.export:save
    torch.jit:RecursiveScriptModule.save
    torch.nested._internal.ops:jagged_scaled_dot_product_attention
    torch.nn:SyncBatchNorm.forward
    torch.nn.attention.flex_attention:_validate_device
    torch.nn.parallel:DistributedDataParallel.__init__
    torch.optim.*:_get_capturable_supported_devices
    torch.optim.*:_get_foreach_kernels_supported_devices
    torch.optim.*:_get_fused_kernels_supported_devices
    torch.optim._functional:sparse_adam
    torch.package:PackageExporter.__init__
    torch.random:_seed_custom_device
    torch.serialization:save
    torch.testing._internal.optests.generate_tests:autograd_registration_check
    torch.utils._foreach_utils:_get_foreach_kernels_supported_devices
    torch.utils._foreach_utils:_get_fused_kernels_supported_devices
    torch.utils.checkpoint:_recomputation_hook.__enter__
    torch.utils.checkpoint:CheckpointFunction.backward
    torch.utils.dlpack:from_dlpack
""".split()  # noqa: SIM905

Bind = Callable[[Any], Any]


def apply(target: str, wrapper: Callable[..., Any], bind: Bind = lambda f: f) -> None:
    """Have calls of one of `TARGETS` go to `wrapper`, which gets the original first."""
    change(target, functools.partial(wrap, wrapper=wrapper, bind=bind))


def change(target: str, edit: Callable[[Any, str], None]) -> None:
    """Call `edit` with the target's owner and its name."""
    if not any(fnmatch.fnmatchcase(target, each) for each in TARGETS):
        raise LookupError(f"{target} is not in the table of patches")
    pattern, _, path = target.partition(":")
    *owners, name = path.split(".")

    def edit_in(module: ModuleType) -> None:
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        return warn_missing(target) if owner is None else edit(owner, name)

    if "*" not in pattern:
        return after_import(pattern, edit_in)
    for module in map(sys.modules.get, fnmatch.filter(list(sys.modules), pattern)):
        if module is not None and hasattr(module, name):
            edit_in(module)


def rename_literal(target: str, old: Any, new: Any) -> None:
    """Change a device's name in the target's code."""

    def edit(owner: Any, name: str) -> None:
        function = getattr(owner, name)
        function.__code__ = with_literal(function, old, new)

    change(target, edit)


def with_literal(function: Any, old: Any, new: Any) -> CodeType:
    """Return the function's code with one constant changed, also inside a tuple or an inner function.

    Nothing else serves for a device's name in the middle of a long function that has no hook. A wrapper would have to
    repeat the rest of that function for each release of torch, with its hooks, gradients and subclasses.
    """

    def renamed(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return constant.replace(co_consts=renamed(constant.co_consts))
        return new if constant == old else tuple(map(renamed, constant)) if type(constant) is tuple else constant

    code = function.__code__
    if renamed(code.co_consts) == code.co_consts:
        warn_missing(function.__qualname__)
    return code.replace(co_consts=renamed(code.co_consts))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], bind: Bind = lambda f: f) -> None:
    """Have calls of `owner.name` go to `wrapper`, which gets the original first. Other libraries use this."""
    original = getattr(owner, name, None)
    if original is None:
        warn_missing(f"{owner.__name__}.{name}")
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, bind(patched))


def warn_missing(target: str) -> None:
    warnings.warn(f"torch_pjrt does not know this torch's {target}. Upgrade torch-pjrt.", stacklevel=3)


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call `patch` with the module once it is imported, as importing it here would slow those who never use it."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):  # its `import torch` is what loads this package
        _when_initialized(spec, functools.partial(after_import, name, patch))
    else:
        wrapt.register_post_import_hook(patch, name)


def _when_initialized(spec: Any, callback: Callable[[], None]) -> None:
    """It is too late to wrap a module's loader once its code runs. But importlib clears this flag when that ends."""

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                self.__class__ = Watched.__base__
                callback()

    spec.__class__ = Watched
