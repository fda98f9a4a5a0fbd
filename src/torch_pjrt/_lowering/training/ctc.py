"""Connectionist temporal classification: the forward and backward recursions as scans over time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert


class _Lattice(NamedTuple):
    """The states are a target's labels, with blanks between them and at both ends."""

    labels: Array  # (batch, states)
    scores: Array  # (time, batch, states), and -inf past the end of the input or the target
    skips: Array  # (batch, states): whether a path may come from two states back
    is_final: Array  # (batch, states)


def _shifted(x: Array, by: int) -> Array:
    return lax.pad(x, np.asarray(-np.inf, x.dtype), [(0, 0, 0), (by, -by, 0)])


def _lattice(op: Context, log_probs: Array, targets: Array, lengths: Array, blank: Array, states: int) -> _Lattice:
    input_lengths, target_lengths = lengths[:, :, None]
    state = jnp.arange(states)[None]
    rows = jnp.arange(len(target_lengths))[:, None]
    starts = rows * targets.shape[1] if targets.ndim == 2 else target_lengths.cumsum(0) - target_lengths
    listed = jnp.pad(targets.ravel(), (0, 1)).at[starts + state // 2].get(mode="clip")
    is_used = state <= 2 * target_lengths
    labels = op.checked_index(jnp.where(is_used & (state % 2 == 1), listed, blank), log_probs.shape[2], RuntimeError)
    is_live = is_used[None] & (jnp.arange(len(log_probs))[:, None, None] < input_lengths[None])
    scores = jnp.where(is_live, jnp.take_along_axis(log_probs, labels[None], 2, mode="promise_in_bounds"), -np.inf)
    return _Lattice(labels, scores, labels != jnp.roll(labels, 2, 1), is_used & (state >= 2 * target_lengths - 1))


def _sum_of_paths(*scores: Array) -> Array:
    return jax.nn.logsumexp(jnp.stack(scores), 0)


def forward(op: Context, log_probs: Array, targets: Array, lengths: Array, blank: Array) -> list[Array]:
    """Return the losses and the forward variables. `lengths` holds the inputs' and then the targets'."""
    lattice = _lattice(op, log_probs, targets, lengths, blank, op.results[1].shape[2])

    def step(alpha: Array, scores: Array) -> tuple[Array, Array]:
        alpha = _sum_of_paths(alpha, _shifted(alpha, 1), jnp.where(lattice.skips, _shifted(alpha, 2), -np.inf)) + scores
        return alpha, alpha

    start = jnp.full(lattice.labels.shape, -np.inf, op.dtype).at[:, 0].set(0)
    alphas = lax.scan(step, start, lattice.scores)[1]
    last = jnp.where(lengths[0, :, None] > 0, alphas[lengths[0] - 1, jnp.arange(len(start))], start)
    return [-jax.nn.logsumexp(jnp.where(lattice.is_final, last, -np.inf), 1), alphas.swapaxes(0, 1)]


def backward(
    op: Context,
    grad: Array,
    log_probs: Array,
    targets: Array,
    lengths: Array,
    losses: Array,
    alphas: Array,
    blank: Array,
    zero_infinity: Array,
) -> list[Array]:
    """As torch's, it is the gradient by the logits that a log_softmax made `log_probs` from."""
    lattice = _lattice(op, log_probs, targets, lengths, blank, alphas.shape[2])
    remaining = (lengths[0][None] - jnp.arange(len(log_probs))[:, None])[:, :, None]

    def step(beta: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, steps_left = inputs
        onward = _sum_of_paths(beta, _shifted(beta, -1), _shifted(jnp.where(lattice.skips, beta, -np.inf), -2))
        onward = jnp.where(steps_left == 1, convert(jnp.where(lattice.is_final, 0, -np.inf), op.dtype), onward)
        return onward + scores, onward

    end = jnp.full(lattice.labels.shape, -np.inf, op.dtype)
    onward = lax.scan(step, end, (lattice.scores, remaining), reverse=True)[1]
    losses = losses[None, :, None]
    posteriors = lax.exp(alphas.swapaxes(0, 1) + onward + losses)
    by_class = jnp.zeros_like(log_probs).at[:, jnp.arange(len(end))[:, None], lattice.labels].add(posteriors)
    slopes = jnp.where(losses == np.inf, np.nan, lax.exp(log_probs) - by_class) * grad[None, :, None]
    return [jnp.where((remaining > 0) & ~(zero_infinity & (losses == np.inf)), slopes, 0)]
