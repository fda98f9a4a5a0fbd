"""`TORCH_PJRT_CHECK`: compares each program's results with those of torch's CPU kernels."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_pjrt._execute import host, padded_jobs, replay, rounding
from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.replay import Arrays
from torch_pjrt._execute.state import Flight
from torch_pjrt._execute.values import Value, on_host
from torch_pjrt._ir.graph import Graph, Node
from torch_pjrt._ir.plans import OpPlan
from torch_pjrt._lowering import dtypes
from torch_pjrt._programs.programs import Program
from torch_pjrt._programs.tracing import Cell, Tracing
from torch_pjrt._runtime import client, options, settings, source
from torch_pjrt._shim import native

MOST_OPS_SHOWN = 12


class Mismatch(RuntimeWarning):
    """A program's result differs from the CPU's by more than rounding."""


def inputs_to_check(job: Job, program: Program) -> Arrays | None:
    """Return copies of the inputs, which the launch may overwrite. None is for a job that is not compared."""
    if not settings.checks or program.interface.calls_python or not program.where.is_fully_addressable:
        return None
    return _copies(job.inputs)


def compare(flight: Flight) -> None:
    """Warn if a result of a job that was just launched differs. After that, nothing more is compared."""
    inputs, flight.checked_inputs = flight.checked_inputs, None
    if inputs is None or not np.asarray(flight.status):  # a check that has failed will be raised
        return
    report = native.plainly(functools.partial(_difference, flight.job, padded_jobs.exact_graph(flight.job), inputs))
    if report is not None:
        settings.checks = False
        warnings.warn(report, Mismatch, stacklevel=1)


def _copies(values: Sequence[Value]) -> Arrays:
    return [None if value.array is None else on_host(value).copy() for value in values]


def _difference(job: Job, graph: Graph, inputs: Arrays) -> str | None:
    made = {place: array for place, array in enumerate(_copies(job.outputs)) if array is not None and array.size}
    found = [_flat(array, array.dtype) for array in made.values()]

    def on_cpu() -> list[torch.Tensor]:
        results = replay.evaluate(graph, job.numbers, inputs, _by_xla)
        return [_flat(results[place], array.dtype) for place, array in made.items()]

    try:
        wrong = rounding.outliers(found, on_cpu)
    except (NotImplementedError, RuntimeError) as error:  # such as for a dtype that only CUDA's kernel takes
        warnings.warn(f"TORCH_PJRT_CHECK skipped a program that the CPU cannot run: {error}", stacklevel=1)
        return None
    for index, (place, is_wrong) in enumerate(zip(made, wrong)):
        if is_wrong.any():
            is_wrong = is_wrong.view(len(found[index]), -1).any(1)
            ours, theirs = found[index][is_wrong][0].item(), on_cpu()[index][is_wrong][0].item()
            summary = (
                f"{int(is_wrong.sum())} of {len(is_wrong)} values differ, such as {ours} where the CPU has {theirs}"
            )
            return f"TORCH_PJRT_CHECK: {summary}. They come from:\n{_ops_behind(job, graph, graph.outputs[place])}"
    return None


def _flat(array: Any, dtype: np.dtype) -> torch.Tensor:
    return host.bytes_of(array).view(dtypes.to_torch(dtype))


def _ops_behind(job: Job, graph: Graph, output: int) -> str:
    needed, lines = {output}, []
    for statement in reversed(list(graph.single_statements())):
        if not needed.isdisjoint(statement.outputs):
            needed.update(statement.sources)
            lines.append(f"  {statement.plan}, at {source.describe(job.line(statement.position))}")
    earlier = len(lines) - MOST_OPS_SHOWN
    return "\n".join([f"  {earlier} earlier ops"] * (earlier > 0) + lines[:MOST_OPS_SHOWN][::-1])


def _by_xla(plan: OpPlan, storages: Arrays, numbers: Sequence[Any]) -> Arrays:
    """Return the outputs of an op that the CPU cannot stand in for: one that draws random numbers, or a JAX op."""
    graph = Graph.of([Node(plan, tuple(~index for index in range(len(storages))))], len(storages))

    def run(arrays: Sequence[Any]) -> list[Any]:
        tracing = Tracing()
        values = tracing.run(graph, list(map(Cell, arrays)), numbers, lambda _: None)
        return [tracing.final(values[output]) for output in range(len(plan.output_bytes))]

    with client.numerics():
        return jax.tree.map(np.array, jax.jit(run, compiler_options=options.with_defaults(()))(storages))
