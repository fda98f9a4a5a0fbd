"""A job's compiled form: which numbers it takes, which inputs it reuses, and what its checks mean."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._runtime import client, compiler, tuning
from torch_pjrt._trace import placement, twins
from torch_pjrt._trace.evaluation import Cell, Evaluation
from torch_pjrt._trace.jobs import Job
from torch_pjrt._trace.values import POISONED, Kind

_VECTOR_DTYPES = {"f": np.float64, "V": np.float64, "c": np.complex128}  # "V" is bfloat16; the rest are int64


class Program:
    """Holds no reference to the job that it was made from, nor to any array."""

    def __init__(self, job: Job, previous: "Program | None" = None) -> None:
        """`previous` has the same key, but relied on numbers that changed or reused a live input."""
        slots = [slot for plan, _ in job.nodes for slot in plan.slots]
        self.constants = {i: job.numbers[i] for i, slot in enumerate(slots) if not slot.varies and i not in job.varying}
        if previous is None:
            self.twins = twins.find(job)
        else:
            self.constants = {i: n for i, n in previous.constants.items() if job.numbers[i] == n}
            # All are given up at once, so that they cost one compile at most.
            self.twins = previous.twins if twins.still_equal(previous.twins, job.numbers) else {}
        vectors = defaultdict(list)
        for index, slot in enumerate(slots):
            if index not in self.constants and index not in self.twins:
                vectors[_VECTOR_DTYPES.get(slot.dtype.kind, np.int64)].append(index)
        self._vectors = list(vectors.items())
        self._passed = [index for index, value in enumerate(job.inputs) if value.array is not None]
        self._reusable = {index for index in job.spent if not job.inputs[index].pinned}
        if previous is not None:
            self._reusable &= previous.donated
        self.kinds: list[Kind] | None = None

    def serves(self, job: Job) -> bool:
        numbers, inputs = job.numbers, job.inputs
        return (
            self.donated <= job.spent
            and [numbers[index] for index in self.constants] == list(self.constants.values())
            and twins.still_equal(self.twins, numbers)
            and not any([inputs[index].pinned for index in self.donated])  # noqa: C419 (a list is faster)
        )

    def lower(self, job: Job) -> jax.stages.Lowered:
        evaluation, cells = Evaluation(), list[Cell]()

        @jax.jit
        def tape(*arguments: Array) -> tuple[list[Array | None], list[Array]]:
            cells[:] = self._evaluate(job, evaluation, arguments)
            return [cell.array for cell in cells], [jnp.stack(evaluation.codes)] if evaluation.codes else []

        def main(*arguments: Array) -> list[Any]:
            arrays, codes = tape(*arguments)
            return [*(arrays[index] for index in order), *codes]

        main.__name__ = re.sub(r"\W", "_", job.name or "torch_pjrt")
        for_numbers = placement.number_sharding(job)
        kinds = [job.inputs[index].kind for index in self._passed]
        specs = [jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=kind.sharding) for kind in kinds]
        specs += [jax.ShapeDtypeStruct((len(slots),), dtype, sharding=for_numbers) for dtype, slots in self._vectors]
        with client.numerics():
            tape.trace(*specs)
            shardings = placement.output_shardings(job, cells)
            donors = self._pair_donors(job, cells, shardings)
            # JAX gives the nth donor of a shape to the nth result of that shape.
            made = [index for index, cell in enumerate(cells) if cell.array is not None]
            order = sorted(made, key=lambda index: donors.get(index, len(job.inputs)))
            self.donated = frozenset(donors.values())
            lowered = jax.jit(
                main,
                donate_argnums=[position for position, index in enumerate(self._passed) if index in self.donated],
                out_shardings=[shardings[index] for index in order] + [for_numbers] * bool(evaluation.codes),
                keep_unused=True,
            ).lower(*specs)
        self.order = order
        self.checks, self.guarding = evaluation.checks, evaluation.guarding
        self.doubts = [frozenset() if cell.intact else cell.doubts for cell in cells]
        return lowered

    def compile(self, job: Job) -> None:
        where = placement.number_sharding(job)
        self.executable = compiler.compile_lowered(self.lower(job), job.options, where)
        self.temporary_bytes, allocated, needed = compiler.working_bytes(self.executable)
        compiler.require_fit(needed)
        self._blocks = where.num_devices == 1 and tuning.prefers_own_thread(allocated)

    def launch(self, job: Job) -> list[Array]:
        """Start the job, fill its output values, and return the results, the checks' codes last."""
        inputs, numbers = job.inputs, job.numbers
        arguments = [inputs[index].array for index in self._passed]
        arguments += [np.array([numbers[index] for index in slots], dtype) for dtype, slots in self._vectors]
        results = tuning.on_this_thread(lambda: self._call(arguments)) if self._blocks else self._call(arguments)
        if self.kinds is None:
            self.kinds = [Kind.of(array) for array in results[: len(self.order)]]
        values = list(job.outputs.values())
        for index, array, kind in zip(self.order, results, self.kinds):
            value = values[index]
            value.array, value.kind = array, kind
        return results

    def _call(self, arguments: list[Any]) -> list[Array]:
        with jax.enable_x64(True):
            return self.executable(*arguments)

    def _evaluate(self, job: Job, evaluation: Evaluation, arguments: Sequence[Array]) -> list[Cell]:
        arrays = dict(zip(self._passed, arguments))
        inputs = [
            evaluation.poisoned_input(index) if value.kind is POISONED else Cell(arrays.get(index), origin=index)
            for index, value in enumerate(job.inputs)
        ]
        numbers = list(job.numbers)
        for (_, slots), vector in zip(self._vectors, arguments[len(self._passed) :]):
            for index, number in zip(slots, jnp.unstack(vector)):
                numbers[index] = number
        for index, first in self.twins.items():
            numbers[index] = numbers[first]
        produced = evaluation.run(job.nodes, inputs, numbers, job.lines)
        return [produced[output] for output in job.outputs]

    def _pair_donors(self, job: Job, cells: Sequence[Cell], shardings: Sequence[Any]) -> dict[int, int]:
        """For each output that can take over an input's buffer, that input. An update takes its own."""
        free = {index: job.inputs[index].kind for index in self._passed if index in self._reusable}
        wanted = {
            output: Kind.of(cell.array, sharding)
            for output, (cell, sharding) in enumerate(zip(cells, shardings))
            if cell.array is not None and sharding is not None
        }
        donors: dict[int, int] = {}
        for output, kind in wanted.items():
            origin = cells[output].origin
            if origin is not None and free.get(origin) is kind:
                donors[output] = origin
                del free[origin]
        spare = defaultdict(list)
        for index, kind in reversed(free.items()):
            spare[kind].append(index)
        for output, kind in wanted.items():
            if output not in donors and spare[kind]:
                donors[output] = spare[kind].pop()
        return donors
