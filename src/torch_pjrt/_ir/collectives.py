"""A collective, as the plan of a node."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_pjrt._ir.plans import Plan
from torch_pjrt._ir.views import View


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Collective(Plan):
    """It reads its first operand, and deals the flat result out to the others. Each is all of its storage."""

    group: Any  # see `_execute/joining.py`
    function: Callable[..., Any]  # of the replicas' groups, the flat operand and the option
    option: Any
    source: View
    targets: tuple[View, ...]

    @property
    def call(self) -> str:
        """What all the ranks of its group must have called."""
        return f"{self.name} of {self.source.numel} elements of {self.source.dtype}"

    def _description(self) -> Any:
        return self.name, self.source, self.targets

    def __str__(self) -> str:
        return f"{self.name} of {self.source}"


@functools.lru_cache(maxsize=4096)
def collective(
    name: str, group: Any, function: Callable[..., Any], option: Any, source: View, targets: tuple[View, ...]
) -> Collective:
    written = tuple(range(1, 1 + len(targets)))
    return Collective(
        name,
        reads=(0,),
        written=written,
        replaced=written,
        output_bytes=tuple(view.storage_nbytes for view in targets),
        work=source.numel + sum(view.numel for view in targets),
        is_collective=True,
        group=group,
        function=function,
        option=option,
        source=source,
        targets=targets,
    )
