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
def explain(*, schedules: bool = False) -> Iterator[Report]:
    """Note why each cut, compile, replay and fallback in the block happened, and print that to stderr at its end.

    With `schedules`, also note how each graph ran.
    """
    report = Report()

    def listen(event: events.Event) -> None:
        report.append(event)

    audiences = [events.listeners, *[events.schedule_listeners] * schedules]
    for listeners in audiences:
        listeners.append(listen)
    try:
        yield report
    finally:
        for listeners in audiences:
            listeners.remove(listen)
        print(report, file=sys.stderr)
