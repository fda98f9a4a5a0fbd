"""Rules for elementwise primitives, reductions, scans, sorts, products and batches of matrices."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_pjrt._lowering.primitives import ELEMENTWISE
from torch_pjrt._lowering.sizes import varies
from torch_pjrt._shapes.rules import shortcuts
from torch_pjrt._shapes.rules.arrays import NoRule, Padded, bound_of, full_axis, is_full, resized
from torch_pjrt._shapes.rules.interpreter import Site, rule


def _each(site: Site, results: Any) -> list[Any]:
    return list(results) if site.primitive.multiple_results else [results]


@rule(" ".join(ELEMENTWISE))
def _elementwise(site: Site, *operands: Padded, **_: Any) -> list[Padded]:
    aligned = site.bounds.aligned(operands)
    axes = tuple(max(each, key=len) for each in zip(*(x.axes for x in aligned if x.axes)))
    return [Padded(array, axes) for array in _each(site, site.bind(*aligned))]


@rule("igamma igammac igamma_grad_a regularized_incomplete_beta")
def _iterative(site: Site, *operands: Padded) -> list[Padded]:
    """They loop until every element has converged."""
    return _elementwise(site, *(site.bounds.filled(x, x.dims, 1) for x in operands))


@rule("optimization_barrier")
def _barrier(site: Site, *operands: Padded) -> list[Padded]:
    return [Padded(array, x.axes) for array, x in zip(site.bind(*operands), operands)]


@rule("bitcast_convert_type")
def _bitcast(site: Site, x: Padded, **_: Any) -> Padded:
    return Padded(site.bind(x), (*x.axes, *map(full_axis, site.shape[len(x.axes) :]))[: len(site.shape)])


def identity_of(operation: str, dtype: np.dtype) -> Any:
    """Return the value that changes no result of a reduction, by the end of its primitive's name."""
    if operation.endswith(("max", "min", "logsumexp")):
        is_min = operation.endswith("min")
        if jnp.issubdtype(dtype, np.integer):
            return np.array(np.iinfo(dtype).max if is_min else np.iinfo(dtype).min, dtype)
        return is_min if dtype == np.bool_ else np.inf if is_min else -np.inf
    return ~np.zeros((), dtype) if operation.endswith("and") else int(operation.endswith("prod"))


def _without(x: Padded, dims: Sequence[int], array: Any) -> Padded:
    return Padded(array, tuple(axis for dim, axis in enumerate(x.axes) if dim not in dims))


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
def _reduction(site: Site, x: Padded, axes: Sequence[int], **_: Any) -> Padded:
    if site.primitive.name.startswith("arg"):  # of equal elements they take the first, which is no padding
        x = site.bounds.compact(x, axes)
    return _without(x, axes, site.bind(site.bounds.filled(x, axes, identity_of(site.primitive.name, x.dtype))))


@rule("reduce")
def _general_reduction(site: Site, *operands: Padded, dimensions: Sequence[int], **_: Any) -> list[Padded]:
    arrays, starts = site.bounds.aligned(operands[: len(operands) // 2]), operands[len(operands) // 2 :]
    filled = [site.bounds.filled(x, dimensions, start.array) for x, start in zip(arrays, starts)]
    return [_without(arrays[0], dimensions, array) for array in site.bind(*filled, *starts)]


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def _running(site: Site, x: Padded, axis: int, **_: Any) -> Padded:
    return Padded(site.bind(site.bounds.filled(x, [axis], identity_of(site.primitive.name, x.dtype))), x.axes)


@rule("sort")
def _sort(site: Site, *operands: Padded, dimension: int, num_keys: int, **_: Any) -> list[Padded]:
    aligned = [site.bounds.compact(x, [dimension]) for x in site.bounds.aligned(operands)]
    axes = aligned[0].axes
    is_real = site.bounds.is_real(axes, [dimension])
    keys = [] if is_real is None else [Padded(~is_real, axes)]
    return [Padded(array, axes) for array in site.bind(*keys, *aligned, num_keys=num_keys + len(keys))[len(keys) :]]


@rule("top_k")
def _top_k(site: Site, x: Padded, k: Any, axis: int = -1, **_: Any) -> list[Padded]:
    bounds, dim, taken = site.bounds, axis % len(x.axes), site.bounds.compact_axis(k)
    x = bounds.compact(x, [dim])
    longer = x.axes[dim][0]._replace(bound=max(bound_of(taken), x.array.shape[dim])) if x.axes[dim] else None
    x = x if longer is None else x.with_axis(resized(x.array, dim, longer.bound), dim, (longer,))
    x = bounds.filled(x, [dim], identity_of("max", x.dtype))
    return [x.with_axis(array, dim, taken) for array in site.bind(x, k=bound_of(taken))]


@rule("dot_general")
def _product(site: Site, a: Padded, b: Padded, dimension_numbers: Any, **_: Any) -> Padded:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a, b = site.bounds.matched(a, [*a_summed, *a_batch], b, [*b_summed, *b_batch])
    free = (*_without(a, [*a_summed, *a_batch], None).axes, *_without(b, [*b_summed, *b_batch], None).axes)
    if (product := _product_without_padding(site, a, b, dimension_numbers)) is not None:
        return Padded(product, free)
    a, b = site.bounds.filled(a, a_summed, 0), site.bounds.filled(b, b_summed, 0)  # both, as 0 * NaN is NaN
    product = shortcuts.product(a.array, b.array, dimension_numbers, site.params["precision"], site.results[0].dtype)
    product = site.bind(a, b) if product is None else product
    return Padded(product, (*(a.axes[dim] for dim in a_batch), *free))


def _product_without_padding(site: Site, a: Padded, b: Padded, dimension_numbers: Any) -> Any:
    """Return a library's product of two matrices, of which only the first one's rows or the summed axis has padding."""
    (a_summed, b_summed), (a_batch, _) = dimension_numbers
    if a_batch or len(a_summed) != 1 or not len(a.axes) == len(b.axes) == 2 or not is_full(b.axes[1 - b_summed[0]]):
        return None
    padded = [dim for dim in a.dims if not is_full(a.axes[dim])]
    if len(padded) != 1 or not a.dtype == b.dtype == site.results[0].dtype:
        return None
    factors = [(site.bounds.value(size), bound) for size, bound in a.axes[padded[0]]]
    summed = a_summed[0], b_summed[0]
    return shortcuts.product_without_padding(a.array, b.array, summed, padded[0], factors, site.params["precision"])


@rule("cholesky eig eigh geqrf householder_product lu lu_pivots_to_permutation qr svd triangular_solve fft")
def _batched(site: Site, *operands: Padded, **params: Any) -> list[Padded]:
    """Only the leading dimensions, which number the problems, may vary."""
    own = len(params["fft_lengths"]) if "fft_lengths" in params else 1 if "permutation_size" in params else 2
    batch = range(len(operands[0].axes) - own)
    if any(varies(*x.shape[len(batch) :]) for x in (*operands, *site.results)):
        raise NoRule(f"JAX's {site.primitive.name} can only have a batch that varies")
    aligned = [site.bounds.filled(x, batch, 0) for x in site.bounds.aligned(operands, batch)]
    return [
        Padded(array, (*aligned[0].axes[: len(batch)], *map(full_axis, array.shape[len(batch) :])))
        for array in _each(site, site.bind(*aligned))
    ]
