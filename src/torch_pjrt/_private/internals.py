"""The private names of torch and JAX that this package reads. Each is looked up, and its module imported, at first use.

Ops such as `torch._assert_async` are not listed, nor are private attributes of objects, such as an op's `_schema`.
"""

import pkgutil
import sys
from typing import Any

PATHS = {
    "cluster_state": "jax._src.distributed.global_state",
    "jaxlib": "jax._src.lib._jax",
    "jax_profiler": "jax._src.lib._profiler",  # the public functions can only write a trace to the disk
    "batched_device_put": "jax._src.lib.xla_client.batched_device_put",
    "xla_bridge": "jax._src.xla_bridge",
    "are_functorch_transforms_active": "torch._C._are_functorch_transforms_active",
    "current_autograd_node": "torch._C._current_autograd_node",
    "DeviceType": "torch._C._autograd.DeviceType",
    "conv_determine_backend_memory_format": "torch._C._conv_determine_backend_memory_format",
    "DisableAutocast": "torch._C._DisableAutocast",
    "DisableTorchDispatch": "torch._C._DisableTorchDispatch",
    "dispatch_has_kernel": "torch._C._dispatch_has_kernel",
    "dispatch_has_kernel_for_dispatch_key": "torch._C._dispatch_has_kernel_for_dispatch_key",
    "dispatch_key_parse": "torch._C._dispatch_key_parse",
    "FrameAction": "torch._C._dynamo.eval_frame._FrameAction",
    "FrameExecStrategy": "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "set_code_exec_strategy": "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "ExcludeDispatchKeyGuard": "torch._C._ExcludeDispatchKeyGuard",
    "is_batchedtensor": "torch._C._functorch.is_batchedtensor",
    "is_legacy_batchedtensor": "torch._C._functorch.is_legacy_batchedtensor",
    "get_cudnn_sdp_enabled": "torch._C._get_cudnn_sdp_enabled",
    "get_flash_sdp_enabled": "torch._C._get_flash_sdp_enabled",
    "get_fp32_precision_getter": "torch._C._get_fp32_precision_getter",
    "get_math_sdp_enabled": "torch._C._get_math_sdp_enabled",
    "get_mem_efficient_sdp_enabled": "torch._C._get_mem_efficient_sdp_enabled",
    "get_overrideable_sdp_enabled": "torch._C._get_overrideable_sdp_enabled",
    "get_schema": "torch._C._get_schema",
    "get_sdp_priority_order": "torch._C._get_sdp_priority_order",
    "is_alias_of": "torch._C._is_alias_of",
    "jit_get_schemas_for_operator": "torch._C._jit_get_schemas_for_operator",
    "len_torch_dispatch_stack": "torch._C._len_torch_dispatch_stack",
    "pop_torch_dispatch_stack": "torch._C._pop_torch_dispatch_stack",
    "RecordFunctionFast": "torch._C._profiler._RecordFunctionFast",
    "push_on_torch_dispatch_stack": "torch._C._push_on_torch_dispatch_stack",
    "SchemaInfo": "torch._C._SchemaInfo",
    "SDPBackend": "torch._C._SDPBackend",
    "select_conv_backend": "torch._C._select_conv_backend",
    "set_conj": "torch._C._set_conj",
    "set_neg": "torch._C._set_neg",
    "should_allow_numbers_as_tensors": "torch._C._should_allow_numbers_as_tensors",
    "DispatchKey": "torch._C.DispatchKey",
    "DispatchKeySet": "torch._C.DispatchKeySet",
    "Event": "torch._C.Event",
    "Stream": "torch._C.Stream",
    "has_internal_overlap": "torch._debug_has_internal_overlap",
    "decomposition_table": "torch._decomp.decomposition_table",
    "TransformGetItemToIndex": "torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex",
    "aot_autograd": "torch._dynamo.backends.common.aot_autograd",
    "reset_code_caches": "torch._dynamo.reset_code_caches",
    "HigherOrderOperator": "torch._ops.HigherOrderOperator",
    "OpOverload": "torch._ops.OpOverload",
    "OpPacket": "torch._ops.OpOverloadPacket",
    "register_device_module": "torch._register_device_module",
    "fake_tensor": "torch._subclasses.fake_tensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor.FunctionalTensor",
    "autocast_arguments": "torch.amp.autocast_mode._cast",
    "execution_engine": "torch.autograd.Variable._execution_engine",
    "backend_plugins": "torch.distributed.Backend._plugins",
    "get_default_store": "torch.distributed.distributed_c10d._get_default_store",
    "GlooOptions": "torch.distributed.ProcessGroupGloo._Options",
    "nested_view": "torch.nested._internal.nested_tensor.nested_view_from_values_offsets_lengths",
    "autocast_nested_attention": "torch.nested._internal.sdpa._autocast",
    "validate_nested_attention": "torch.nested._internal.sdpa._validate_sdpa_input",
    "vmap_for_bhqkv": "torch.nn.attention.flex_attention._vmap_for_bhqkv",
    "SyncBatchNorm": "torch.nn.modules._functions.SyncBatchNorm",
    "set_autograd_fallback_mode": "torch.testing._internal.optests.autograd_registration.set_autograd_fallback_mode",
    "disable_current_modes": "torch.utils._python_dispatch._disable_current_modes",
    "TorchDispatchMode": "torch.utils._python_dispatch.TorchDispatchMode",
    "pytree": "torch.utils._pytree",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    try:
        found = globals()[name] = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        raise ImportError(f"torch_pjrt needs {PATHS[name]}, which this release lacks. Upgrade torch-pjrt.") from error
    return found


def call_kernel(overload: Any, dispatch_key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return overload._op_dk(dispatch_key, *args, **kwargs)


def is_in_forward_mode() -> bool:
    return sys.modules["torch.autograd.forward_ad"]._current_level >= 0


def device_assignment(sharding: Any) -> tuple[Any, ...]:
    return sharding._device_assignment


def lower_with_rules(program: Any, rules: Any) -> Any:
    """Lower a traced JAX program, with these rules in place of its primitives' own."""
    from jax.interpreters import mlir

    return program.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))
