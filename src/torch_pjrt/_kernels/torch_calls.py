"""`call_torch`: torch code as a function of JAX arrays.

The code runs on stand-in tensors and a private tape, so no tracer ever sits in a storage. What it
recorded is then applied to the arrays. Its derivative is a second such call, to torch's autograd.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from torch_pjrt._cache import Cache
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._execute.values import Failure, Value, poison
from torch_pjrt._kernels.scopes import call_in_scope
from torch_pjrt._kernels.traced import MOST_FUNCTIONS
from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import PASSED, Context
from torch_pjrt._lowering.portable import under_any_options
from torch_pjrt._private.internals import pytree
from torch_pjrt._record import capture, planner, recorder
from torch_pjrt._runtime import client
from torch_pjrt._shim import native

Flat = Callable[..., Sequence[torch.Tensor]]
_SEED = 0x5EED_0F_CA11_70_4C4  # marks, among a capture's numbers, where the caller's random key goes
_ESCAPED = Failure(RuntimeError, "This tensor was made inside call_torch, and has no value outside that call.")


@hidden_from_dynamo
def call_torch(fn: Callable[..., Any], /, *args: Any, rng: Array | None = None, **kwargs: Any) -> Any:
    """Call torch code on pytrees of JAX arrays, also under `jax.jit`, `grad` and `vmap`. Gradients are torch's.

    Arrays reach `fn` as xla tensors, and the tensors that it returns come back as arrays. `rng` is a
    JAX key for its random ops. Without one they follow `torch.manual_seed`, which a jitted program cannot.
    """
    if not callable(fn):
        raise TypeError(f"call_torch takes a function first, but got {type(fn).__name__}.")
    if rng is not None and not isinstance(rng, Array | np.ndarray):
        raise TypeError(f"rng must be a JAX random key, such as jax.random.key(0), but is {rng!r}.")
    leaves, structure = jax.tree.flatten((args, kwargs))
    is_array = [isinstance(leaf, Array | np.ndarray) for leaf in leaves]
    templates: list[Any] = []

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        args, kwargs = jax.tree.unflatten(structure, [next(given) if a else leaf for leaf, a in zip(leaves, is_array)])
        outer, jax_structure = jax.tree.flatten(fn(*args, **kwargs))
        inner, torch_structure = pytree.tree_flatten(outer)  # such as the outputs of transformers
        constants = {place: leaf for place, leaf in enumerate(inner) if not isinstance(leaf, torch.Tensor)}
        templates.append((jax_structure, torch_structure, constants))
        return [leaf for leaf in inner if isinstance(leaf, torch.Tensor)]

    arrays = [jnp.asarray(leaf) for leaf, wanted in zip(leaves, is_array) if wanted]
    program, weights = _capture(flat, arrays)
    results = iter(_differentiable(flat, program, weights, _seed_for(program, rng), arrays))
    jax_structure, torch_structure, constants = templates[0]
    inner = [constants[place] if place in constants else next(results) for place in range(torch_structure.num_leaves)]
    return jax.tree.unflatten(jax_structure, pytree.tree_unflatten(inner, torch_structure))


@dataclass(frozen=True, eq=False)
class _Program:
    """A capture as a function of a seed, the tensors that it closes over, and its arguments."""

    segment: capture.Segment
    x64: bool  # the caller's setting

    def __call__(self, seed: Array, *arrays: Array) -> list[Array]:
        return under_any_options(self._run)(seed, *arrays)

    def _run(self, seed: Array, *arrays: Array) -> list[Array]:
        remaining, seed = iter(arrays), lax.bitcast_convert_type(seed, np.int64)
        constants = [next(remaining) if is_given else None for is_given in self.segment.constants]
        numbers = [seed if number == _SEED else number for number in self.segment.numbers]
        op = Context((), None, planner.matmul_precision(), None)
        results: list[Any] = replace(self.segment, constants=constants, numbers=numbers)(op, list(remaining))
        for code in op.codes:  # a JAX program cannot raise
            results = [jnp.where(code == PASSED, r, jnp.nan) if dtypes.is_inexact(r.dtype) else r for r in results]
        with jax.enable_x64(self.x64):
            wanted = [jax.dtypes.canonicalize_dtype(result.dtype) for result in results]
        return [result.astype(dtype) for result, dtype in zip(results, wanted)]


_programs = Cache[Any, _Program](MOST_FUNCTIONS)  # equal captures share a function, and so JAX's caches


def _capture(function: Flat, arrays: Sequence[Array]) -> tuple[_Program, list[Any]]:
    """Return the program, and the values of the outside tensors that it reads."""
    device = torch.device("xla", native.checked_index(-1))
    with native.Lock(), jax.core.eval_context(), torch.inference_mode(False), torch.enable_grad():
        if not recorder.is_capturing():
            recorder.sync("call_torch() was called")
        oldest = native.locate(torch.empty(1, device=device))[0]
        stand_ins = [torch.empty(a.shape, dtype=dtypes.to_torch(a.dtype), device=device) for a in arrays]

        def run() -> list[torch.Tensor]:
            with _marked_draws(device.index), _confined(oldest):
                return [result.to(device) for result in function(*stand_ins)]

        try:
            segment, _ = capture.capture(run, stand_ins, device.index)
        except recorder.CutInCapture as error:
            raise RuntimeError(f"call_torch cannot trace this function: {error}") from error
        finally:
            for tensor in stand_ins:
                native.store(native.locate(tensor)[0], poison(Value(), _ESCAPED))
    weights = [constant for constant in segment.constants if constant is not None]
    segment = replace(segment, constants=[constant is not None for constant in segment.constants])
    x64 = jax.enable_x64.value
    key = (segment.graph, repr(segment.numbers), *map(tuple, (segment.constants, segment.parameters, segment.results)))
    return _programs.find((key, x64)) or _programs.put((key, x64), _Program(segment, x64)), weights


@contextlib.contextmanager
def _marked_draws(index: int) -> Iterator[None]:
    """The generator really advances, so that code which saves and restores its state repeats its draws."""
    outer, was_paused = native.default_generator(index), native.pause_draws(False)
    native.stand_in_generator(torch.Generator(f"xla:{index}").manual_seed(_SEED))
    try:
        yield
    finally:
        native.stand_in_generator(
            outer if len(recorder.current().captures) > 1 and outer.initial_seed() == _SEED else None
        )
        native.pause_draws(was_paused)


@contextlib.contextmanager
def _confined(oldest: int) -> Iterator[None]:
    """Refuse writes to storages from before the call, and make the call's own unreadable after it."""
    tapes = recorder.current().captures[-1].values()
    try:
        yield
    finally:
        written = [storage for tape in tapes for _, storage in tape.pending()]
        for storage in written:
            if storage > oldest:
                native.store(storage, poison(Value(), _ESCAPED))
    if any(storage < oldest for storage in written):
        raise RuntimeError(
            "The function given to call_torch writes to a tensor from outside, such as a module's buffer, which "
            "JAX code cannot do. Pass that tensor as an argument and return it, as with torch.func.functional_call."
        )


def _seed_for(program: _Program, rng: Array | None) -> Any:
    if _SEED not in program.segment.numbers:
        return np.zeros(2, np.uint32)
    if rng is not None:
        return jax.random.bits(rng, (2,), np.uint32)
    if isinstance(lax.add(0, 0), jax.core.Tracer):
        raise RuntimeError(
            "The function given to call_torch draws random numbers, and a jitted program would repeat them in "
            "every run. Pass rng=, a JAX random key. Or is the module meant to be in eval() mode?"
        )
    stream = np.array(native.draw(None, native.checked_index(-1)), np.int64)
    return np.random.SeedSequence(stream.view(np.uint32)).generate_state(2)


def _differentiable(function: Flat, program: _Program, weights: list[Any], seed: Any, arrays: list[Array]) -> Any:
    @jax.custom_vjp
    def call(seed: Any, arrays: list[Array]) -> list[Array]:
        return call_in_scope(program, client.numerics, [seed, *weights, *arrays])

    def forward(seed: Any, arrays: list[Any]) -> tuple[list[Array], Any]:
        values = [array.value for array in arrays]
        # Which arrays vary has to reach `backward` as structure: the leaves would become arrays.
        varied = {place: None for place, array in enumerate(arrays) if array.perturbed and _is_inexact(array.value)}
        return call(seed.value, values), (seed.value, values, varied)

    def backward(saved: Any, grads: list[Any]) -> tuple[None, list[Array | None]]:
        seed, values, varied = saved
        given = {i: jnp.conj(g) for i, g in enumerate(grads) if not isinstance(g, SymbolicZero) and _is_inexact(g)}
        pullback = functools.partial(_pull_back, function, list(varied), list(given))
        arrays = [*values, *given.values()]
        found = dict(zip(varied, _differentiable(pullback, *_capture(pullback, arrays), seed, arrays)))
        # For complex numbers, JAX's gradient is the conjugate of torch's.
        return None, [jnp.conj(found[place]) if place in found else None for place in range(len(values))]

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(seed, arrays)


def _is_inexact(array: Any) -> bool:
    return dtypes.is_inexact(array.dtype)


def _pull_back(function: Flat, varied: list[int], heads: list[int], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Return the gradients of the `varied` arguments, given all arguments and the gradients of the results `heads`."""
    is_nested = any(tensor.requires_grad for tensor in tensors)
    count = len(tensors) - len(heads)
    sources = [tensors[place].requires_grad_() for place in varied]
    results = function(*(tensor.clone() for tensor in tensors[:count]))  # it may write to its arguments
    pairs = [(results[head], grad) for head, grad in zip(heads, tensors[count:]) if results[head].requires_grad]
    if not (pairs and sources):
        return [torch.zeros_like(source) for source in sources]
    outputs, grads = zip(*pairs)
    return list(torch.autograd.grad(outputs, sources, grads, create_graph=is_nested, materialize_grads=True))
