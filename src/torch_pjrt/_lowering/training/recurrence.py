"""One direction of one recurrent layer as a scan over time, and its gradient as a scan back.

Only the products with the state are inside the loops. The input's product and all the weights'
gradients are single products over every step. The state is carried in float32 or wider.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, opmath, widen

State = tuple[Array, ...]  # the hidden state, and an LSTM's cell state


def _lstm(gates: Array, state: State) -> State:
    write, keep, candidate, read = jnp.split(gates, 4, -1)
    cell = lax.logistic(keep) * state[1] + lax.logistic(write) * lax.tanh(candidate)
    return lax.logistic(read) * lax.tanh(cell), cell


def _gru(gates: Array, state: State) -> State:
    reset, keep, from_input, from_state = jnp.split(gates, 4, -1)
    candidate = lax.tanh(from_input + lax.logistic(reset) * from_state)
    return (candidate + lax.logistic(keep) * (state[0] - candidate),)


def _gru_gates(from_input: Array, from_state: Array) -> Array:
    """The candidate's two parts stay apart, as the reset gate scales only one."""
    shared = from_input.shape[-1] // 3 * 2
    parts = from_input[..., :shared] + from_state[..., :shared], from_input[..., shared:], from_state[..., shared:]
    return jnp.concatenate(parts, -1)


@dataclass(frozen=True)
class Cell:
    update: Callable[[Array, State], State]
    weight_blocks: int
    gate_blocks: int
    gates: Callable[[Array, Array], Array] = lax.add  # linear in the input's and the state's products


CELLS = {
    "lstm": Cell(_lstm, 4, 4),
    "gru": Cell(_gru, 3, 4, _gru_gates),
    "rnn_tanh": Cell(lambda gates, _: (lax.tanh(gates),), 1, 1),
    "rnn_relu": Cell(lambda gates, _: (jax.nn.relu(gates),), 1, 1),
}


def _linear(op: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = jnp.matmul(convert(x, op.dtype), weight, precision=op.precision, preferred_element_type=opmath(op.dtype))
    return y if bias is None else y + widen(bias)


def _weight_gradient(op: Context, grad: Array, x: Array) -> Array:
    grad, x = (convert(each, op.dtype).reshape(each.shape[0] * each.shape[1], each.shape[2]) for each in (grad, x))
    return _linear(op, lax.optimization_barrier(grad.T), x)


def _where_live(live: Array | None, new: State, old: Sequence[Array | int]) -> State:
    return new if live is None else tuple(jnp.where(live[:, None], a, b) for a, b in zip(new, old))


def forward(op: Context, cell: Cell, reverse: bool, saves: bool, given: Mapping[str, Array]) -> list[Array]:
    """Return the outputs and the last state. With `saves`, also each step's gates and the state before it.

    `given` has "x" as (time, batch, features), "h", "w_ih" and "w_hh", and may have "c", "b_ih", "b_hh",
    the projection "w_hr", and "live" as (time, batch), which is false past a sequence's end.
    """
    w_hh = given["w_hh"].T

    def step(state: State, inputs: tuple[Array, Array | None]) -> tuple[State, State]:
        from_input, live = inputs
        gates = cell.gates(from_input, _linear(op, state[0], w_hh, given.get("b_hh")))
        new = cell.update(gates, state)
        if "w_hr" in given:
            new = _linear(op, new[0], given["w_hr"].T), new[1]
        return _where_live(live, new, state), (convert(new[0], op.dtype), *((gates, *state) if saves else ()))

    first = tuple(widen(given[name]) for name in "hc" if name in given)
    from_input = _linear(op, given["x"], given["w_ih"].T, given.get("b_ih"))
    last, by_step = lax.scan(step, first, (from_input, given.get("live")), reverse=reverse)
    return [by_step[0], *(convert(part, op.dtype) for part in last), *by_step[1:]]


def backward(
    op: Context, cell: Cell, reverse: bool, given: Mapping[str, Array], saved: Sequence[Array], grads: Sequence[Array]
) -> dict[str, Array]:
    """Return the gradient of each of `given`, from those of the outputs and the last state."""

    def split(grad_gates: Array) -> tuple[Array, Array]:
        product = jax.ShapeDtypeStruct((*grad_gates.shape[:-1], len(given["w_hh"])), grad_gates.dtype)
        return jax.linear_transpose(cell.gates, product, product)(grad_gates)

    def step(later: State, inputs: tuple[Array, Array, State, Array | None]) -> tuple[State, State]:
        grad_output, gates, state, live = inputs
        new, pullback = jax.vjp(cell.update, gates, state)
        grad_new = _where_live(live, (later[0] + widen(grad_output), *later[1:]), (0, 0))
        grad_cell = (_linear(op, grad_new[0], given["w_hr"]), grad_new[1]) if "w_hr" in given else grad_new
        grad_gates, grad_state = pullback(grad_cell)
        earlier = (grad_state[0] + _linear(op, split(grad_gates)[1], given["w_hh"]), *grad_state[1:])
        return _where_live(live, earlier, later), (grad_gates, *((grad_new[0], new[0]) if "w_hr" in given else ()))

    gates, *states = saved
    steps = (grads[0], gates, tuple(states), given.get("live"))
    first, by_step = lax.scan(step, tuple(map(widen, grads[1:])), steps, reverse=not reverse)
    grad_gates, *projected = by_step
    for_input, for_state = split(grad_gates)
    gradients = {
        "x": _linear(op, for_input, given["w_ih"]),
        **dict(zip("hc", first)),
        "w_ih": _weight_gradient(op, for_input, given["x"]),
        "w_hh": _weight_gradient(op, for_state, states[0]),
        "b_ih": for_input.sum((0, 1)),
        "b_hh": for_state.sum((0, 1)),
    }
    if projected:
        gradients["w_hr"] = _weight_gradient(op, *projected)
    return {name: convert(gradient, op.dtype) for name, gradient in gradients.items()}
