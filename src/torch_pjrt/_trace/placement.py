"""Decides where a job's inputs and outputs live."""

from collections.abc import Sequence

import numpy as np
from jax.sharding import Sharding

from torch_pjrt._runtime import client
from torch_pjrt._trace.evaluation import Cell
from torch_pjrt._trace.jobs import Job
from torch_pjrt._trace.plans import ForeachPlan, OpPlan
from torch_pjrt._trace.values import Kind


def place_inputs(job: Job) -> None:
    """Move uploads that will be used again onto the device. The others go with the call."""
    waiting = [index for index, value in enumerate(job.inputs) if type(value.array) is np.ndarray]
    if any(job.inputs[index].array.dtype == np.uint8 for index in waiting):
        _retype_bytes(job, {~index for index in waiting if job.inputs[index].array.dtype == np.uint8})
    for index in waiting:
        value = job.inputs[index]
        if index not in job.spent and value.kind.sharding is not None:
            value.array = client.put(value.array, value.kind.sharding)


def number_sharding(job: Job) -> Sharding:
    """Where the vectors of run-time numbers go."""
    return client.sharding_of(job.device)


def output_shardings(job: Job, outputs: Sequence[Cell]) -> list[Sharding | None]:
    """The sharding of each output; None leaves it to XLA."""
    return [client.sharding_of(job.device)] * len(outputs)


def _retype_bytes(job: Job, sources: set[int]) -> None:
    """torch.load uploads bytes. On the host it is free to give them the type of their first use."""
    for plan, operands in job.nodes:
        if not sources:
            return
        if isinstance(plan, ForeachPlan):
            uses = [(e.operands[o.index], o.view) for e in plan.elements for o in e.plan.operands]
        else:
            uses = [(o.index, o.view) for o in plan.operands] if isinstance(plan, OpPlan) else []
        for position, view in uses:
            if operands[position] in sources:
                sources.remove(operands[position])
                value = job.inputs[~operands[position]]
                if view.storage_nbytes % view.dtype.itemsize == 0 and view.array_dtype != np.bool_:
                    typed = value.array.reshape(-1).view(view.array_dtype)
                    value.array = typed.reshape(view.memory_shape) if view.is_whole else typed
                    value.kind = Kind.of(value.array, value.kind.sharding)
