"""Runs a job on torch's own CPU kernels, where compiling it would take longer than it could save.

Only for the CPU platform, whose arrays torch can read in place. Random numbers still come from XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch_pjrt._execute import host
from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.values import on_host
from torch_pjrt._ir.arguments import Constant, Number, Operand, leaves, map_leaves
from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.graph import Graph
from torch_pjrt._ir.plans import ForeachPlan, OpPlan, Plan
from torch_pjrt._ir.views import View
from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import Context, Spec
from torch_pjrt._passes.replayable import is_replayable
from torch_pjrt._runtime import client, executables
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._shim import native

Arrays = Sequence[np.ndarray | None]  # None is a storage that was never written


class _Storage(NamedTuple):
    tensor: torch.Tensor  # any tensor that starts where the storage does
    view: View | None  # the view that `tensor` is, if it is known
    shape: tuple[int, ...]  # of the array that the storage becomes


def can_read(job: Job) -> bool:
    own = client.sharding_of(job.cut.device)
    return all(each is None or each.sharding == own for each in {value.type for value in job.inputs})


def run(job: Job) -> None:
    """Fill the job's outputs. Its inputs stay as they are, so that XLA can take over if this raises."""
    native.plainly(functools.partial(_run, job))


def _run(job: Job) -> None:
    arrays = evaluate(job.graph, job.numbers, [None if value.array is None else on_host(value) for value in job.inputs])
    for value, array in zip(job.outputs, arrays):
        if array is not None:
            value.array, value.type = array, ArrayType.of(array, client.sharding_of(job.cut.device))


def evaluate(
    graph: Graph, all_numbers: Sequence[Any], inputs: Arrays, otherwise: Callable[..., Arrays] | None = None
) -> Arrays:
    """Return the graph's outputs. `otherwise(plan, storages, numbers)` gives those of an op that is not served."""
    storages = {~index: _from_array(array) for index, array in enumerate(inputs)}
    last_use = {source: position for position, node in enumerate(graph.nodes) for source in node.sources}
    kept = set(graph.outputs)
    for plan, sources, _, position, outputs, indices in graph.statements():
        numbers = [all_numbers[index] for index in indices]
        if otherwise is not None and isinstance(plan, OpPlan) and not is_replayable(plan):
            made = list(map(_from_array, otherwise(plan, [_to_array(storages[s]) for s in sources], numbers)))
        else:
            for source in {sources[index] for index in plan.written}:
                if source < 0 and (storage := storages[source]) is not None:
                    storages[source] = storage._replace(tensor=storage.tensor.clone())
            fresh = _apply(storages, plan, sources, numbers)
            made = [*(storages[sources[index]] for index in plan.written), *fresh]
        storages.update(pair for pair in zip(outputs, made) if pair[0] in last_use or pair[0] in kept)
        for source in sources:
            if last_use[source] == position and source not in kept:
                storages.pop(source, None)
    return [_to_array(storages[output]) for output in graph.outputs]


def _apply(
    storages: dict[int, _Storage | None], plan: Plan, sources: Sequence[int], numbers: Sequence[Any]
) -> list[_Storage]:
    if isinstance(plan, ForeachPlan):
        steps = [(e.plan, [sources[i] for i in e.operands], [numbers[i] for i in e.slots]) for e in plan.elements]
        return [storage for step in steps for storage in _apply(storages, *step)]
    if not isinstance(plan, OpPlan):
        return []

    def fill(leaf: Operand | Number | Constant) -> Any:
        if isinstance(leaf, Operand):
            offset = 0 if leaf.offset_slot is None else numbers[leaf.offset_slot]
            return _tensor_for(storages, sources[leaf.index], leaf.view, offset)
        if isinstance(leaf, Constant):
            return torch.device("cpu") if isinstance(leaf.value, torch.device) else leaf.value
        number = bool(numbers[leaf.slot]) if leaf.dtype == np.bool_ else numbers[leaf.slot]
        return number if leaf.tensor_dtype is None else torch.tensor(number, dtype=leaf.tensor_dtype)

    signature = plan.signature
    arguments = map_leaves(fill, signature.template)
    if plan.draws:
        arguments[0].copy_(_draw(plan, numbers))
        return []
    returned = zip(signature.operator(arguments), signature.operator.returned_arguments)
    if not signature.fresh:
        return []
    new = leaves([value for value, position in returned if position is None])
    results = [result for result, spec in zip(new, signature.results[len(plan.written) :]) if spec is not None]
    return [_as_planned(result, view) for result, view in zip(results, signature.fresh, strict=True)]


def _tensor_for(storages: dict[int, _Storage | None], source: int, view: View, offset: int) -> torch.Tensor:
    storage = storages[source]
    if storage is None:
        length = view.storage_nbytes // view.dtype.itemsize
        shape = view.memory_shape if view.is_whole else (length,)
        storage = storages[source] = _Storage(torch.zeros(length, dtype=view.dtype), None, shape)
    if storage.view is view:
        return storage.tensor
    if storage.tensor.dtype == view.dtype and not (view.conj or view.neg):
        return storage.tensor.as_strided(view.sizes, view.strides, offset)
    return host.tensor_over(storage.tensor.untyped_storage(), view, offset)


def _as_planned(result: torch.Tensor, view: View) -> _Storage:
    if (result.shape, result.dtype) != (view.sizes, view.dtype):
        raise RuntimeError(f"the CPU gave {result.dtype}{list(result.shape)} where {view} was planned")
    if result.stride() != view.strides or result.storage_offset() or result.is_conj() or result.is_neg():
        result = torch.empty_strided(view.sizes, view.strides, dtype=view.dtype).copy_(result)
    return _Storage(result, view, view.memory_shape)


def _from_array(array: np.ndarray | None) -> _Storage | None:
    if array is None:
        return None
    return _Storage(host.bytes_of(array).view(dtypes.to_torch(array.dtype)), None, array.shape)


def _to_array(storage: _Storage | None) -> np.ndarray | None:
    if storage is None or storage.tensor.numel() == 0:
        return None
    flat = storage.tensor.as_strided((storage.tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(dtypes.to_numpy(flat.dtype)).reshape(storage.shape)


def _draw(plan: OpPlan, numbers: Sequence[Any]) -> torch.Tensor:
    view, signature = plan.operands[0].view, plan.signature
    spec = Spec((max(1024, 1 << (view.numel - 1).bit_length()),), view.array_dtype)
    parameters = signature.template[1:]
    given = [np.asarray(numbers[leaf.slot], leaf.dtype) for leaf in parameters if isinstance(leaf, Number)]
    parameters = tuple(leaf.dtype if isinstance(leaf, Number) else leaf for leaf in parameters)
    with jax.enable_x64(True):
        sample = _sampler(signature.lowering.function, spec, parameters)(np.array(numbers[-2:], np.int64), *given)
    counts.executions += 1
    return host.bytes_of(sample).view(view.dtype)[: view.numel].view(view.sizes)


@functools.lru_cache(maxsize=64)
def _sampler(function: Any, spec: Spec, parameters: tuple[Any, ...]) -> jax.stages.Compiled:
    def sample(stream: jax.Array, *given: jax.Array) -> jax.Array:
        numbers = iter(given)
        op = Context((spec,), None, jax.lax.Precision.HIGHEST, tuple(stream))
        return function(op, None, *(p.value if isinstance(p, Constant) else next(numbers) for p in parameters))

    numbers = [np.zeros((), dtype) for dtype in parameters if isinstance(dtype, np.dtype)]
    with client.numerics():
        lowered = jax.jit(sample, out_shardings=client.sharding_of(0)).lower(np.zeros(2, np.int64), *numbers)
    return executables.compile_lowered(lowered, client.sharding_of(0))
