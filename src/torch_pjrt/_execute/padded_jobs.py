"""Turns a job into one that runs on padded arrays, and back."""

import functools
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jax import lax
from jax.sharding import Sharding

from torch_pjrt._execute import values
from torch_pjrt._execute.jobs import Job, Padding
from torch_pjrt._execute.state import DeviceState
from torch_pjrt._execute.values import Value
from torch_pjrt._ir.array_types import POISONED, ArrayType
from torch_pjrt._ir.graph import Graph
from torch_pjrt._lowering import dtypes
from torch_pjrt._runtime import client, events, executables
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._schedule.schedules import Allowed, Padded
from torch_pjrt._shapes import shardings
from torch_pjrt._shapes.buckets import is_padded_as
from torch_pjrt._shapes.formulas import Sizes, shape_at
from torch_pjrt._shim import native


def padded(job: Job, schedule: Padded) -> Job:
    """Return the padded job. It takes over from `job` as the reader of its inputs."""
    bucket, variables = schedule.bucket, schedule.variables
    assert bucket is not None
    to_pad = []
    for storage, indices in bucket.fit.inputs_by_storage.items():
        types = [job.inputs[index].type for index in indices]
        if others := {
            each for each in set(types) if each and not is_padded_as(each, storage, bucket.bounds, variables)
        }:
            to_pad += [index for index, each in zip(indices, types) if each in others]
    sizes = values.value_with(np.array(variables, np.int32), client.sharding_of(job.cut.device), is_shared=True)
    client.count_upload(sizes.array.nbytes)
    native.start_reading([sizes])
    return replace(
        job,
        graph=bucket.graph,
        inputs=[*job.inputs, sizes],
        donatable=job.donatable | {len(job.inputs)},  # so that it goes with each call
        allowed=job.allowed & Allowed.BLOCKS,
        varying=job.varying | bucket.fit.varying_numbers,
        padding=Padding(bucket, variables, job.graph, sorted(to_pad)),
        schedule=None,
    )


def pad_inputs(state: DeviceState, job: Job, padding: Padding) -> None:
    """Give the job padded copies of the settled inputs that need them."""
    inputs = list(job.inputs)
    if any(inputs[index].type is POISONED for index in padding.inputs_to_pad):
        return
    for index in padding.inputs_to_pad:
        storage, old = padding.bucket.fit.inputs[index], inputs[index]
        sizes, bounds = shape_at(storage.shape, padding.variables), shape_at(storage.shape, padding.bucket.bounds)
        dtype = dtypes.to_numpy(storage.dtype)
        whole, is_on_device = old.type.whole or old.type, type(old.array) is not np.ndarray and not old.type.on_mesh
        if whole.has_held and is_on_device and (old.type.sizes or whole.shape, whole.dtype) == (sizes, dtype):
            with jax.enable_x64(True):
                new = values.value_with(_resizer(whole, bounds)(old.array))
            counts.executions += 1
        else:
            new = _padded_on_host(old, sizes, bounds, dtype)
            state.padded_kinds.add((old.type.dtype, len(old.type.shape)))
        inputs[index], new.type, new.failure = new, new.type.holding(sizes), old.failure
    native.start_reading(inputs)
    native.stop_reading(job.inputs)
    job.inputs, job.donatable, padding.inputs_to_pad = inputs, job.donatable.union(padding.inputs_to_pad), []


@functools.lru_cache(maxsize=64)
def _resizer(old: ArrayType, bounds: Sizes) -> jax.stages.Compiled:
    """Return the program that moves an array from one bucket to another."""

    def resize(array: jax.Array) -> jax.Array:
        return lax.pad(array, np.zeros((), old.dtype), [(0, new - size, 0) for size, new in zip(old.shape, bounds)])

    with client.numerics():
        lowered = jax.jit(resize).lower(jax.ShapeDtypeStruct(old.shape, old.dtype, sharding=old.sharding))
    return executables.compile_lowered(lowered, cast(Sharding, old.sharding))


def _padded_on_host(old: Value, sizes: Sizes, bounds: Sizes, dtype: np.dtype) -> Value:
    """On the device, each exact size would compile."""
    array = values.blank(bounds, dtype)
    array[tuple(map(slice, sizes))] = np.ascontiguousarray(values.on_host(old)).reshape(-1).view(dtype).reshape(sizes)
    if type(old.array) is not np.ndarray:
        client.count_download(old.array.nbytes)
        client.count_upload(array.nbytes)
    sharding = shardings.carried_over(old.type.sharding, old.type.sizes or old.type.shape, sizes, bounds)
    return values.value_with(client.put(array, sharding) if old.type.on_mesh else array, sharding)


def mark_outputs(job: Job, padding: Padding) -> None:
    """Give each padded output of a job that was launched its true sizes."""
    for shape, places in padding.bucket.boundary_of(job.graph).outputs.items():
        sizes, outputs = shape_at(shape, padding.variables), [job.outputs[place] for place in places]
        holding = {whole: whole.holding(sizes) for whole in {value.type for value in outputs}}
        for value in outputs:
            value.type = holding[value.type]


def exact(job: Job, padding: Padding) -> Job:
    """Return the exact form of a padded job, or part, that met a failure or cannot be run. The other parts follow."""
    padding.is_given_up = True
    if job.error is not None and not padding.bucket.has_failed:
        padding.bucket.has_failed = True
        summary = str(job.error).strip().partition("\n")[0]
        events.report("unpadded", f"its padded program cannot be run: {summary}", job.line(0))
    return replace(job, graph=exact_graph(job), padding=None, schedule=None, error=None, has_output_types=False)


def exact_graph(job: Job) -> Graph:
    """Return the job's graph with the plans that were recorded."""
    return job.graph if job.padding is None else job.padding.bucket.exact_form(job.graph, job.padding.recorded)
