"""Tells `explain()` about cuts, compiles, replays and fallbacks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch_pjrt._runtime import source


@dataclass(frozen=True)
class Event:
    """One thing that cost time.

    `kind` is "cut", "compile", "recompile", "pad", "unpadded", "replay", "fallback", "unrolled" or "schedule".
    """

    kind: str
    cause: str
    where: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.cause}, at {self.where}"


listeners: list[Callable[[Event], None]] = []
schedule_listeners: list[Callable[[Event], None]] = []


def report(kind: str, cause: str, line: source.Line = None) -> None:
    if hearers := tuple(schedule_listeners if kind == "schedule" else listeners):
        event = Event(kind, cause, source.describe(line or source.user_line()))
        for listener in hearers:
            listener(event)
