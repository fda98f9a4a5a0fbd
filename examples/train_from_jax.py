"""Train a torch module from JAX with optax. Its forward and backward passes are inside one jitted step."""

import jax
import optax
import torch
import torch.nn.functional as F
from torch import nn

import torch_pjrt

STEPS, LEARNING_RATE = 30, 0.02


def make_task():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 2))
    points = torch.randn(256, 2)
    return model, points, (points.prod(1) > 0).long()


def main():
    model, points, labels = (part.to("xla") for part in make_task())
    weights, points, labels = torch_pjrt.to_jax((dict(model.named_parameters()), points, labels.int()))
    optimizer = optax.adam(LEARNING_RATE)

    def torch_loss(weights, points, labels):
        return F.cross_entropy(torch.func.functional_call(model, weights, points), labels.long())

    @jax.jit
    def step(weights, state, points, labels):
        loss, grads = jax.value_and_grad(lambda w: torch_pjrt.call_torch(torch_loss, w, points, labels))(weights)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, updates), state, loss

    state, losses = optimizer.init(weights), []
    for _ in range(STEPS):
        weights, state, loss = step(weights, state, points, labels)
        losses.append(float(loss))
    model.load_state_dict(torch_pjrt.from_jax(weights))
    return model, losses


if __name__ == "__main__":
    losses = main()[1]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {STEPS} steps")
