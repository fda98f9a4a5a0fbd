"""A library's kernel together with a portable form of it. The choice is made when the program is lowered.

JAX gets the portable form to differentiate, to batch and to run by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from torch_pjrt._lowering.context import Spec
from torch_pjrt._runtime import client

Form = Callable[..., Sequence[Array]]
Allows = Callable[[Any], bool]  # from JAX's context of a module, whether it may hold the library's kernel


def either(
    by_library: Form,
    portable: Form,
    operands: Sequence[Array],
    results: Sequence[Spec],
    allows: Allows,
    traced: ClosedJaxpr | None = None,
) -> Sequence[Array]:
    """Both forms take `operands` and return a list of `results`. They are traced later, and may close over no array.

    `traced` is the trace of `by_library`, for one that JAX must see to tell it about the devices.
    """
    forms = {"by_library": by_library, "portable": portable}
    return either_p.bind(*operands, **forms, results=tuple(results), allows=allows, traced=traced)


def _with_our_numerics(form: Form) -> Form:
    """It may be traced by the user's JAX code, under that code's settings."""

    def wrapped(*operands: Array) -> list[Array]:
        with client.numerics():
            return list(form(*operands))

    return wrapped


def _lower(context: Any, *operands: Any, by_library: Form, portable: Form, allows: Allows, **_: Any) -> Any:
    form = by_library if allows(context.module_context) else portable
    with client.numerics():
        return mlir.lower_fun(_with_our_numerics(form), multiple_results=True)(context, *operands)


def _push_forward(primals: Any, tangents: Any, portable: Form, **_: Any) -> Any:
    """Operands without a tangent are held fixed: a zero would cost a product, and turn an infinity into NaN."""
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    return jax.jvp(_of_only(moving, portable, primals), [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Any, *operands: Any, portable: Form, **_: Any) -> list[Any]:
    linear = [index for index, x in enumerate(operands) if ad.is_undefined_primal(x)]
    transposed = jax.linear_transpose(_of_only(linear, portable, operands), *(operands[i].aval for i in linear))
    found = dict(zip(linear, transposed([ad.instantiate_zeros(each) for each in cotangents])))
    return [found.get(index) for index in range(len(operands))]


def _of_only(indices: Sequence[int], form: Form, operands: Sequence[Any]) -> Form:
    def partial(*given: Array) -> Sequence[Array]:
        replaced = dict(zip(indices, given))
        return _with_our_numerics(form)(*(replaced.get(index, x) for index, x in enumerate(operands)))

    return partial


def _batch(operands: Any, dims: Any, portable: Form, results: Any, **_: Any) -> Any:
    return jax.vmap(_with_our_numerics(portable), tuple(dims))(*operands), [0] * len(results)


either_p = Primitive("library_or_portable")
either_p.multiple_results = True
either_p.def_impl(lambda *operands, portable, **_: _with_our_numerics(portable)(*operands))
either_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*each) for each in results])
mlir.register_lowering(either_p, _lower)
ad.primitive_jvps[either_p] = _push_forward
ad.primitive_transposes[either_p] = _transpose
batching.primitive_batchers[either_p] = _batch
