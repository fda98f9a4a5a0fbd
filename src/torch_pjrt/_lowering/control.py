"""XLA's branches and loops around captured bodies, with the bodies' checks and random numbers.

A body takes its own arrays, and then the *shared* ones, which are the same in every turn unless it writes to them. It
returns its results, and then all of the shared arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import PASSED, Check, Context

Arrays = Sequence[Array]
Body = Callable[[Context, Arrays], list[Any]]


class _State(NamedTuple):
    """What goes from one run of a body to the next."""

    written: dict[int, Array]  # by their places among the shared arrays
    failed: Any  # the number of the first check that has failed, or -1
    code: Any
    runs: Any


class Flow:
    """One call's bodies. Each method returns its results, and then the shared arrays that were written."""

    def __init__(self, op: Context, bodies: Sequence[Body], shared: Arrays, written: Sequence[int]) -> None:
        self._op, self._bodies, self._shared = op, bodies, shared
        self._start = _State({place: shared[place] for place in written}, np.int32(-1), np.int64(PASSED), np.uint32(0))
        self._checks: list[Check] = []
        self._first_check: dict[Body, int] = {}

    def branch(self, predicate: Array) -> list[Array]:
        on_true, on_false = self._bodies
        results, state = lax.cond(
            predicate.reshape(()).astype(bool),
            lambda: self._run(on_true, [], self._start),
            lambda: self._run(on_false, [], self._start),
        )
        return self._finish(results, state)

    def scan(self, carry: Arrays, sequences: Arrays) -> list[Array]:
        def turn(before: tuple[Arrays, _State], items: Arrays) -> Any:
            results, state = self._run(self._bodies[0], [*before[0], *items], before[1])
            return (results[: len(carry)], state), results[len(carry) :]

        (last, state), stacked = lax.scan(turn, (list(carry), self._start), list(sequences))
        return self._finish([*last, *stacked], state)

    def loop(self, carry: Arrays) -> list[Array]:
        _, last, state = lax.while_loop(self._goes_on, self._turn, self._tested(list(carry), self._start))
        return self._finish(last, state)

    def logged_loop(self, carry: Arrays, most_turns: int, has_begun: bool) -> list[Array]:
        """Return the count of turns with whether the loop goes on, and the carry after each turn."""

        def turn(before: Any) -> Any:
            count, logs, loop = before
            loop = self._turn(loop)
            logs = [lax.dynamic_update_index_in_dim(log, each, count, 0) for log, each in zip(logs, loop[1])]
            return count + 1, logs, loop

        first = (np.True_, list(carry), self._start) if has_begun else self._tested(list(carry), self._start)
        blanks = [jnp.zeros((most_turns, *each.shape), each.dtype) for each in carry]
        count, logs, last = lax.while_loop(
            lambda now: (now[0] < most_turns) & self._goes_on(now[2]), turn, (np.int32(0), blanks, first)
        )
        return self._finish([jnp.stack([count, self._goes_on(last).astype(np.int32)]), *logs], last[2])

    def _tested(self, carry: Arrays, state: _State) -> tuple[Any, Arrays, _State]:
        (holds,), state = self._run(self._bodies[0], carry, state)
        return holds, carry, state

    def _turn(self, before: tuple[Any, Arrays, _State]) -> tuple[Any, Arrays, _State]:
        return self._tested(*self._run(self._bodies[1], *before[1:]))

    def _goes_on(self, now: tuple[Any, Arrays, _State]) -> Any:
        """After a failed check, in the loop or before it, the values are garbage on which it might never end."""
        return now[0] & (now[2].failed < 0) & self._op.may_write

    def _run(self, body: Body, arrays: Arrays, state: _State) -> tuple[list[Array], _State]:
        stream = None
        if self._op.stream is not None:  # each run is a generator of its own
            high, low = jax.random.key_data(jax.random.fold_in(self._op.key(), state.runs)).astype(np.int64)
            stream = high << 32 | low, jnp.zeros((), np.int64)
            state = state._replace(runs=state.runs + np.uint32(1))
        inner = Context((), None, self._op.precision, stream)
        results = body(inner, [*arrays, *(state.written.get(i, each) for i, each in enumerate(self._shared))])
        count = len(results) - len(self._shared)
        state = state._replace(written={place: results[count + place] for place in state.written})
        if body not in self._first_check:  # JAX may trace it again
            self._first_check[body] = len(self._checks)
            self._checks += inner.checks
        for number, code in enumerate(inner.codes, self._first_check[body]):
            is_first = (state.failed < 0) & (code != PASSED)
            failed, code = jnp.where(is_first, np.int32(number), state.failed), jnp.where(is_first, code, state.code)
            state = state._replace(failed=failed, code=code)
        return results[:count], state

    def _finish(self, results: Arrays, state: _State) -> list[Array]:
        self._op.checks += self._checks
        self._op.codes += [jnp.where(state.failed == number, state.code, PASSED) for number in range(len(self._checks))]
        return [*results, *(state.written[place] for place in sorted(state.written))]
