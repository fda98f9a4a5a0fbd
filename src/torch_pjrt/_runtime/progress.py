"""Says on a terminal that a long compile is under way."""

import os
import sys
import time

from torch_pjrt._runtime import settings, source

PATIENCE_SECONDS = 3.0


class Progress:
    """One wait for the compiler. Its line is rewritten each second, and left standing at the end."""

    def __init__(self) -> None:
        self._start, self._shown = time.monotonic(), 0

    def update(self, what: str, line: source.Line) -> None:
        seconds = time.monotonic() - self._start
        if seconds >= PATIENCE_SECONDS and int(seconds) + 1 != self._shown and _is_watched():
            self._shown = int(seconds) + 1
            where = os.path.basename(source.describe(line))
            print(
                f"\rtorch_pjrt: compiling {what} for {where}, {seconds:.0f} s\033[K",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def finish(self) -> None:
        if self._shown:
            print(file=sys.stderr)


def _is_watched() -> bool:
    return settings.shows_progress and sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
