"""A Llama's training step, written by hand in JAX: the mark for what the device makes of the one in transformers.

Weights have the names and the layouts that they have there, and `config` is a LlamaConfig.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Weights = dict[str, Array]
LEARNING_RATE, BETAS, EPSILON, WEIGHT_DECAY = 1e-3, (0.9, 0.999), 1e-8, 1e-2  # the defaults of torch's AdamW


class State(NamedTuple):
    weights: Weights
    averages: Weights
    squares: Weights
    steps: Array


def start(weights: Weights) -> State:
    zeros = [jax.tree.map(jnp.zeros_like, weights) for _ in range(2)]
    return State(weights, *zeros, jnp.zeros((), jnp.float32))


def rms_norm(config: Any, x: Array, weight: Array) -> Array:
    return weight * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps)


def rotated(config: Any, x: Array) -> Array:
    """`x` is (batch, length, heads, width)."""
    length, half = x.shape[1], x.shape[-1] // 2
    frequencies = config.rope_parameters["rope_theta"] ** -(jnp.arange(half, dtype=x.dtype) / half)
    angles = jnp.arange(length, dtype=x.dtype)[:, None, None] * frequencies
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def layer(config: Any, weights: Weights, index: int, x: Array) -> Array:
    def weight(name: str) -> Array:
        return weights[f"model.layers.{index}.{name}.weight"]

    normed = rms_norm(config, x, weight("input_layernorm"))
    heads = (*x.shape[:2], -1, config.head_dim)
    query, key, value = ((normed @ weight(f"self_attn.{name}_proj").T).reshape(heads) for name in "qkv")
    attended = jax.nn.dot_product_attention(rotated(config, query), rotated(config, key), value, is_causal=True)
    x += attended.reshape(*x.shape[:2], -1) @ weight("self_attn.o_proj").T
    normed = rms_norm(config, x, weight("post_attention_layernorm"))
    gated = jax.nn.silu(normed @ weight("mlp.gate_proj").T) * (normed @ weight("mlp.up_proj").T)
    return x + gated @ weight("mlp.down_proj").T


def next_token_loss(config: Any, weights: Weights, tokens: Array) -> Array:
    x = weights["model.embed_tokens.weight"][tokens]
    for index in range(config.num_hidden_layers):
        x = layer(config, weights, index, x)
    logits = rms_norm(config, x[:, :-1], weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()


def step(config: Any, precision: str, state: State, tokens: Array) -> tuple[State, Array]:
    """`precision` is JAX's: "highest" is torch's default, and "default" is torch's "medium"."""
    with jax.default_matmul_precision(precision):
        loss, grads = jax.value_and_grad(next_token_loss, 1)(config, state.weights, tokens)
    steps, (first, second) = state.steps + 1, BETAS
    averages = jax.tree.map(lambda old, grad: first * old + (1 - first) * grad, state.averages, grads)
    squares = jax.tree.map(lambda old, grad: second * old + (1 - second) * grad * grad, state.squares, grads)

    def updated(weight: Array, average: Array, square: Array) -> Array:
        direction = average / (1 - first**steps) / (jnp.sqrt(square / (1 - second**steps)) + EPSILON)
        return weight - LEARNING_RATE * (direction + WEIGHT_DECAY * weight)

    return State(jax.tree.map(updated, state.weights, averages, squares), averages, squares, steps), loss
