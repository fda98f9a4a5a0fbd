"""Clear errors for what the device cannot do: kinds of tensor that it lacks, and ops that read memory directly."""

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from torch_pjrt._private import internals

_Key = internals.DispatchKey
_KINDS = {_Key.QuantizedXLA: "quantized", _Key.NestedTensorXLA: "strided nested"}
# torch runs these on any device, but they follow a tensor's data pointer, and ours have no memory behind them.
READERS_OF_MEMORY = """
    _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward _rowwise_prune _saturate_weight_to_fp16
    _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_ _sobol_engine_scramble_
    choose_qparams_optimized fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation
    fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_quantize_weight
    fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix
""".split()  # noqa: SIM905

_kernels = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def install() -> None:
    for key, kind in _KINDS.items():
        _fallbacks.m.fallback(key, functools.partial(_refuse_layout, kind), False)
        # torch's own kernel would leave a quantized tensor on the CPU without a word.
        _kernels.m.impl(
            "_to_copy", key, functools.partial(_refuse_layout, kind, torch.ops.aten._to_copy.default), False
        )
    for name in ("_nested_tensor_from_tensor_list", "_nested_view_from_buffer"):
        _kernels.impl(name, lambda *_: refuse("nested_tensor", "strided nested"), "XLA")
    _kernels.impl("_lazy_clone", torch.clone, "XLA")  # torch's would share an address, and so every write
    for key in ("XLA", "AutogradXLA"):  # a composite op runs at whichever comes first
        _kernels.impl("_reshape_from_tensor", _reshape_from_tensor, key)
        for base in READERS_OF_MEMORY:
            for schema in internals.jit_get_schemas_for_operator(f"aten::{base}"):
                name = f"{schema.name}.{schema.overload_name}".rstrip(".")
                _kernels.impl(name, functools.partial(_refuse_reader, name), key)


def require_supported(op_name: str, tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_quantized or tensor.is_nested:
            refuse(op_name, "quantized" if tensor.is_quantized else "strided nested")
        if tensor.is_mkldnn:
            refuse(op_name, "mkldnn")


def refuse(op_name: str, kind: str) -> NoReturn:
    raise NotImplementedError(
        f"{op_name}: the xla device has no {kind} tensors. Keep them on the CPU, or use dense ones."
    )


def _refuse_layout(kind: str, overload: internals.OpOverload, *_args: Any, **_kwargs: Any) -> NoReturn:
    refuse(overload.name(), kind)


def _refuse_reader(op_name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{op_name} reads its tensors' memory on the host. Call it with CPU tensors.")


def _reshape_from_tensor(x: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
    if shape.ndim != 1 or shape.dtype != torch.int64:
        raise RuntimeError(f"_reshape_from_tensor: expected a 1-d int64 shape, got {shape.dtype}{list(shape.shape)}")
    return x.reshape(shape.tolist())
