"""Has recorded work run at the float32 precision that it was recorded under.

On the CPU platform, library calls and replays use torch's kernels. Those read the precision when they run, from a
setting of the whole process, so the device finishes its work before that changes.
"""

from collections.abc import Callable

from torch_pjrt._private import internals, patches
from torch_pjrt._record import recorder

_NEWER_NAMES = {"highest": "ieee", "high": "tf32", "medium": "bf16"}


def connect() -> None:
    patches.apply("torch._C:_set_fp32_precision_setter", _set_for_backend)
    patches.apply("torch._C:_set_float32_matmul_precision", _set_for_products)


def _set_for_backend(original: Callable[..., None], backend: str, op: str, precision: str) -> None:
    if backend in ("generic", "mkldnn"):
        _finish_before_change(backend, op, precision)
    original(backend, op, precision)


def _set_for_products(original: Callable[..., None], precision: str) -> None:
    _finish_before_change("mkldnn", "matmul", _NEWER_NAMES.get(precision, precision))
    original(precision)


def _finish_before_change(backend: str, op: str, precision: str) -> None:
    if internals.get_fp32_precision_getter(backend, op) != precision:
        recorder.finish_every_thread("the precision of float32 changes")
