"""`torch_pjrt.explain`."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator

from torch_pjrt._runtime import events


class Report(list[events.Event]):
    """The events in order. Its text gives each different one once, with how often it happened."""

    def __str__(self) -> str:
        lines = [f"{event}{f' ({count} times)' if count > 1 else ''}" for event, count in Counter(self).items()]
        return "\n".join(lines) or "no cuts, compiles or fallbacks"


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Note why each cut, compile, replay and fallback in the block happened, and print that to stderr at its end."""
    report = Report()

    def listen(event: events.Event) -> None:
        report.append(event)

    events.listeners.append(listen)
    try:
        yield report
    finally:
        events.listeners.remove(listen)
        print(report, file=sys.stderr)
