"""A graph's compiled form: which numbers it takes, which inputs it reuses, and what its checks mean."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from torch_pjrt._ir.array_types import POISONED, ArrayType
from torch_pjrt._ir.graph import BACKWARD, Key
from torch_pjrt._ir.plans import digest_of
from torch_pjrt._ir.verifying import verify
from torch_pjrt._lowering import steering
from torch_pjrt._lowering.context import Check
from torch_pjrt._passes import shardings
from torch_pjrt._passes.numbers import NumberLayout, picker
from torch_pjrt._programs.tracing import EARLIER, Cell, Checks, Tracing
from torch_pjrt._runtime import client, executables, memory
from torch_pjrt._runtime.source import Line


@dataclass(frozen=True)
class Interface:
    """What tracing finds out. It is kept on the disk with the executable."""

    order: list[int]  # the output that each result is. After them come the status and, with checks, their codes.
    results: list[jax.ShapeDtypeStruct]
    donated: frozenset[int]
    checks: list[tuple[int, str, Check]]
    depends_on: list[Checks]  # for each output
    is_intact: list[bool]
    takes_status: bool
    calls_python: bool


class Program:
    """It is built in the background. It holds no reference to its first job, nor to any tensor's array."""

    replicas: Sequence[Any] = ()  # if it has collectives, a device of each rank

    def __init__(
        self,
        key: Key,
        device: int,
        numbers: NumberLayout,
        donatable: frozenset[int],
        name: str | None,
        line_of: Callable[[int], Line],
    ) -> None:
        self.graph, self.types, self.numbers = key.graph, key.types, numbers
        self._device, self._donatable = device, donatable
        self.meshes = shardings.mesh_shardings(self.graph, self.types)
        self.where = shardings.common_sharding(self.graph, self.types, device)
        self.devices = list(self.where.addressable_devices)
        self._passed = [index for index, each in enumerate(self.types) if each not in (None, POISONED)]
        self.pick_passed = picker(self._passed)
        self.result_types: list[ArrayType] | None = None
        self.traced: Future[None] = Future()
        self.has_interface = False  # it stays so if tracing fails
        self.has_run = False
        self._last_vectors: dict[int, tuple[bytes, Array | None]] = {}
        self.built = executables.in_background(functools.partial(self._build, key.options, name, line_of))

    def run(self, arrays: Iterable[Any], numbers: Sequence[Any], status: Any) -> list[Array]:
        """Start the program on the arrays of the inputs that `pick_passed` picks. Return all of its results."""
        arguments = [*arrays, *self._vectors_of(numbers), *[status] * self.interface.takes_status]
        results = client.platform().run(lambda: self._call(arguments), self.needs.allocated, self.where.num_devices)
        if self.result_types is None:  # XLA has chosen their shardings
            self.result_types = [ArrayType.of(array) for array in results[: len(self.interface.order)]]
        self.has_run = True
        return results

    def _vectors_of(self, numbers: Sequence[Any]) -> list[Any]:
        """Return the numbers as arguments. A vector that has been the same twice stays on the device."""
        vectors: list[Any] = self.numbers.arguments(numbers)
        for place, vector in enumerate(vectors):
            last, kept = self._last_vectors.get(place, (None, None))
            if (content := vector.tobytes()) != last:
                self._last_vectors[place] = content, None
            elif kept is not None:
                vectors[place] = kept
                continue
            else:
                vectors[place] = client.put(vector, self.where)
                self._last_vectors[place] = content, vectors[place]
            client.count_upload(vector.nbytes)
        return vectors

    def _call(self, arguments: list[Any]) -> list[Array]:
        with jax.enable_x64(True):
            return self.executable(*arguments)

    def _build(self, options: Any, name: str | None, line_of: Callable[[int], Line]) -> None:
        lower = functools.partial(self._lower, name, line_of)
        options = client.platform().options_for(options, self.where.num_devices)
        try:
            description = self._description(name)
            self.executable = executables.obtain(description, lower, self._adopt, options, self.where, self.replicas)
        finally:
            self._end_tracing()
        self.needs = memory.Needs.of(self.executable, len(self.interface.donated))

    def _description(self, name: str | None) -> str | None:
        if not all(plan.is_portable for plan in self.graph.plans):
            return None
        types = [
            each and (each.shape, each.sizes, each.dtype.name, each.on_mesh and each.sharding) for each in self.types
        ]
        meshes = [(each, [device.id for device in client.devices_of(each)]) for each in self.meshes]
        return digest_of((self.graph.digest, types, meshes, self.numbers, sorted(self._donatable), name))

    def _adopt(self, interface: Interface) -> None:
        self.interface = interface
        self.pick_results, self.pick_donated = picker(interface.order), picker(interface.donated)
        nodes = [self.graph.nodes[position] for position, _, _ in interface.checks]
        # The checks of a backward pass repeat those of its forward pass, so an unrelated read need not wait for them.
        self.delays_reads = interface.calls_python or any(node.phase != BACKWARD for node in nodes)
        self.can_fail_unannounced = interface.calls_python or not all(node.plan.has_checks for node in nodes)
        if not self.meshes:
            self.result_types = [ArrayType.of(result, self.where) for result in interface.results]
        self.has_interface = True
        self._end_tracing()

    def _end_tracing(self) -> None:
        if not self.traced.done():
            self.traced.set_result(None)

    def _lower(self, name: str | None, line_of: Callable[[int], Line]) -> tuple[jax.stages.Lowered, Interface]:
        verify(self.graph)
        tracing, cells = Tracing(), list[Cell]()

        def evaluate(*arguments: Array) -> list[Any]:
            tracing.earlier_passed = arguments[-1]
            cells[:] = self._evaluate(tracing, arguments[:-1], line_of)
            arrays = [tracing.final(cell) for cell in cells]
            status = tracing.passed(frozenset(range(EARLIER, len(tracing.checks))))
            return [
                *(a for a in arrays if a is not None),
                status,
                *([jnp.stack(tracing.codes)] if tracing.codes else []),
            ]

        types: list[Any] = [self.types[index] for index in self._passed]
        specs = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding) for each in types]
        specs += [
            jax.ShapeDtypeStruct((len(slots),), dtype, sharding=self.where) for dtype, slots in self.numbers.vectors
        ]
        specs += [jax.ShapeDtypeStruct((), bool, sharding=self.where)]
        with client.numerics():
            jaxpr = jax.make_jaxpr(evaluate)(*specs)
            takes_status = self.graph.has_update or bool(tracing.checks)
            placed = shardings.output_shardings(self.graph, self.types, self._device, [cell.array for cell in cells])
            donors = self._pair_donors(cells, placed)
            made = [index for index, cell in enumerate(cells) if cell.array is not None]
            # JAX gives the nth donor of a shape to the nth result of that shape.
            places = sorted(range(len(made)), key=lambda place: donors.get(made[place], len(self.types)))
            order, donated = [made[place] for place in places], frozenset(donors.values())
            given_up = [position for position, index in enumerate(self._passed) if index in donated]
            function = steering.as_function(jaxpr, given_up if self.graph.has_update else ())
            traced = steering.as_entry(function, len(made))

            def main(*arguments: Any) -> list[Any]:
                results = traced(*arguments, *[np.True_] * (not takes_status))
                return [*(results[place] for place in places), *results[len(made) :]]

            main.__name__ = re.sub(r"\W", "_", name or "torch_pjrt")
            program = jax.jit(
                main,
                donate_argnums=given_up,
                out_shardings=[placed[index] for index in order] + [self.where] * (1 + bool(tracing.checks)),
                keep_unused=True,
            ).trace(*specs[: None if takes_status else -1])
            lowered = client.platform().lower(program, self.where.num_devices)
        is_ours = all(plan.is_portable for plan in self.graph.plans)
        return lowered, Interface(
            order,
            [jax.ShapeDtypeStruct(jaxpr.out_avals[place].shape, jaxpr.out_avals[place].dtype) for place in places],
            donated,
            tracing.checks,
            [cell.depends_on for cell in cells],
            [cell.is_intact for cell in cells],
            takes_status,
            calls_python=not is_ours and executables.calls_python(lowered.as_text()),
        )

    def _evaluate(self, tracing: Tracing, arguments: Sequence[Array], line_of: Callable[[int], Line]) -> list[Cell]:
        arrays = dict(zip(self._passed, arguments))
        for index, each in enumerate(self.types):
            if each is not None and each.sizes is not None:
                arrays[index] = arrays[index][tuple(map(slice, each.sizes))]
        inputs = [Cell(arrays.get(index), origin=index) for index in range(len(self.types))]
        known = dict(self.numbers.constants)
        for (_, slots), vector in zip(self.numbers.vectors, arguments[len(self._passed) :]):
            known.update(zip(slots, jnp.unstack(vector)))
        given = [known[self.numbers.shared.get(index, index)] for index in range(len(self.graph.slots))]
        values = tracing.run(self.graph, inputs, given, line_of)
        return [values[output] for output in self.graph.outputs]

    def _pair_donors(self, cells: Sequence[Cell], placed: Sequence[Sharding | None]) -> dict[int, int]:
        """Map each output that can take over an input's buffer to that input. An update takes its own."""
        free = {index: self.types[index] for index in self._passed if index in self._donatable}
        wanted = {
            output: ArrayType.of(cell.array, sharding)
            for output, (cell, sharding) in enumerate(zip(cells, placed))
            if cell.array is not None and sharding is not None
        }
        donors: dict[int, int] = {}
        for output, array_type in wanted.items():
            origin = cells[output].origin
            if origin is not None and free.get(origin) is array_type:
                donors[output] = origin
                del free[origin]
        spare = defaultdict(list)
        for index, each in reversed(free.items()):
            spare[each].append(index)
        for output, array_type in wanted.items():
            if output not in donors and spare[array_type]:
                donors[output] = spare[array_type].pop()
        return donors
