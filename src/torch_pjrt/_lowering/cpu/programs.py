"""How a whole program for one device of the CPU platform is lowered and compiled."""

from typing import Any

import jax
from jax.interpreters import mlir

from torch_pjrt._lowering import sealing
from torch_pjrt._lowering.cpu import reductions
from torch_pjrt._runtime import options

# As rules of lowering, these also reach into loops and the user's JAX functions.
RULES: Any = (*reductions.RULES, (sealing.sealed_p, sealing.left_out))


def lower(program: jax.stages.Traced) -> jax.stages.Lowered:
    return program.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=RULES))


def with_its_options(given: options.Options) -> options.Options:
    return options.without_pass(given, reductions.XLA_PASS)
