"""Moves a job's inputs to the devices that it runs on."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Sharding

from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.values import Value
from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.plans import OpPlan
from torch_pjrt._passes.shardings import replicated_over
from torch_pjrt._runtime import client

_array_of = operator.attrgetter("array")


def uploads_of(job: Job) -> list[int]:
    """Return the inputs that still wait on the host. Those that are plain bytes get the type of their first use."""
    holders = list(map(type, map(_array_of, job.inputs)))
    waiting = [index for index, holder in enumerate(holders) if holder is np.ndarray] if np.ndarray in holders else []
    if job.padding is None and (untyped := {~i for i in waiting if job.inputs[i].array.dtype == np.uint8}):
        _retype_bytes(job, untyped)
    return waiting


def keep_uploads(job: Job, waiting: Sequence[int]) -> None:
    """Move the uploads that will be used again onto the device. The others go with the call."""
    for index in waiting:
        value = job.inputs[index]
        if index not in job.donatable and type(value.array) is np.ndarray:
            value.array = client.put(value.array, value.type.sharding)


def move(value: Value, sharding: Sharding) -> None:
    """Lay the value out anew. It is the same value still, so a failure that is yet to be found will reach it."""
    array = client.put(value.array, sharding)
    value.array, value.type = array, ArrayType.of(array, sharding).holding(value.type.sizes)


def replicate_strays(job: Job, shardings: Sequence[Any]) -> None:
    """Replicate over the mesh each input that is not on it."""
    replicated = replicated_over(shardings)
    devices = client.devices_of(replicated)
    for value in job.inputs:
        if type(value.array) is np.ndarray:
            value.type = ArrayType.of(value.array, replicated).holding(value.type.sizes)
        elif value.array is not None and not (value.type.on_mesh and client.devices_of(value.type.sharding) == devices):
            move(value, replicated)


def _retype_bytes(job: Job, sources: set[int]) -> None:
    """torch.load uploads bytes. On the host it is free to give them the type of their first use."""
    for statement in job.graph.single_statements():
        if not sources:
            return
        for operand, source in zip(
            statement.plan.operands if isinstance(statement.plan, OpPlan) else (), statement.sources
        ):
            if source in sources:
                sources.remove(source)
                value, view = job.inputs[~source], operand.view
                is_typable = view.storage_nbytes % view.dtype.itemsize == 0 and view.array_dtype != np.bool_
                if is_typable and value.type.sizes is None:
                    typed = value.array.reshape(-1).view(view.array_dtype)
                    value.array = typed.reshape(view.memory_shape) if view.is_whole else typed
                    value.type = ArrayType.of(value.array, value.type.sharding)
