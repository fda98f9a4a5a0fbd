"""The table from op names, such as "add.Tensor" or "torchvision::roi_align", to lowerings.

A lowering takes a `Context` and then all of the op's arguments in the schema's order, and returns the
new values of the arguments that it writes, followed by the op's new tensors (None for an undefined
one). In-place and out= forms are derived from the functional op's lowering.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch_pjrt._runtime.forms import replaceable

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Lowering:
    function: Callable[..., Any]
    # Arguments that arrive as 0-d arrays, so that a new value needs no new program. "*" is every
    # Scalar. A number given for a Tensor argument always does. Other numbers are part of the key.
    runtime: Sequence[str] = ()
    # Arguments that arrive as Python numbers until they are seen to vary, and then as 0-d arrays.
    constant: Sequence[str] = ()
    # It does not read the arguments that it writes, and gets None for them.
    overwrites: bool = False
    # Given `op.may_write`, it leaves what it writes as it was, unless that is true and its own checks pass. Otherwise
    # the program chooses between all the old elements and all the new ones, for which it has to keep both.
    holds_back: bool = False
    # From the arguments by name, those that it writes although the schema does not say so.
    also_writes: Callable[[Mapping[str, Any]], Sequence[str]] = lambda arguments: ()
    # It is planned by a dry run alone: neither zeros nor ones are valid input.
    needs_real_data: bool = False
    # Each new value of its run-time numbers is planned, though they share a program. For numbers that decide
    # a result's shape, or that torch checks against each other or against a size.
    plans_each_value: bool = False
    # It gets lists of one tensor, and is applied to each element of the real lists.
    foreach: bool = False
    # Offsets taken from the generator. By default, one for a random op.
    draws: int | None = None
    # What errors and profiles call it, if not by the op's name.
    label: str | None = None
    # For one that is not in the table: a name that means this very computation in every process.
    identity: str | None = None
    # If not, it was made for one signature, and cannot be traced with other sizes.
    serves_any_size: bool = True
    # For one that is not in the table: on an accelerator, its numbers may arrive in single precision too.
    takes_rounded_numbers: bool = False


lowerings: dict[str, Lowering] = {}
# Those of them that are this package's own, with their names.
shipped: dict[Lowering, str] = {}


def lowers(names: str, **options: Any) -> Callable[[F], F]:
    """Register a function for the ops in `names`, which are separated by spaces. A platform may replace it by name."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in lowerings, f"{name} has two lowerings"
            lowerings[name] = Lowering(replaceable(function, name), **options)
        return function

    return register


def lowers_each(names: str, single: str) -> None:
    """Register foreach ops that apply the op `single` to each element of their lists."""
    lowering = lowerings[single]

    def each(op: Any, *arguments: Any) -> Any:
        return lowering.function(op, *(a[0] if isinstance(a, list) else a for a in arguments))

    for name in names.split():
        lowerings[name] = replace(lowering, function=each, foreach=True)
