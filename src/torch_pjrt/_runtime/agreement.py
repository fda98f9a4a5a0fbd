"""Finds out, before a program that spans processes starts, whether every rank is about to start the same one.

XLA pairs collectives by their order alone, so unlike ones would exchange the wrong data, or hang. Each rank tells
those 1, 2, 4, ... places after it what it does and what it has heard, so all end with one verdict.

A call is binding, or an offer. Ranks that differ on an offer go on in another way, and the others ask again.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_pjrt._runtime import links

NONE, FAILED_INPUT, DIFFERENCE, DECLINED, ABSENCE = range(5)
Facts = dict[str, Any]  # those of all ranks are merged, and one on which they differ becomes None
_PURPOSE = "agreement"
_one_at_a_time = threading.Lock()
_lasting: list[Any] = []  # sends that nobody waits for
_absences: dict[links.Links, "Trouble"] = {}  # what closed them


class Trouble(NamedTuple):
    kind: int = NONE  # the greatest prevails
    message: str = ""


class _Word(NamedTuple):
    call: str
    is_offer: bool
    trouble: Trouble
    facts: Facts


def connect(processes: Sequence[int], seconds: float) -> links.Links:
    return links.between(processes, _PURPOSE, seconds)


def reach(processes: Sequence[int], rank: int, call: str, trouble: Trouble, seconds: float) -> Trouble:
    """Return the worst trouble of any rank with a binding call."""
    while (found := _spread(processes, rank, _Word(call, False, trouble, {}), seconds).trouble).kind == DECLINED:
        pass
    return found


def offer(processes: Sequence[int], rank: int, call: str, facts: Facts, seconds: float) -> Facts | None:
    """Return the facts of all the ranks if each makes this offer, or else None."""
    word = _spread(processes, rank, _Word(call, True, Trouble(), facts), seconds)
    return None if word.trouble.kind else word.facts


def say_farewell() -> None:
    """A process that exits stays connected until all do. This is what the others hear when they next listen."""
    for each in links.made_for(_PURPOSE):
        for process in each.others:
            with contextlib.suppress(RuntimeError):
                _lasting.extend(each.send_note(process, None))


def _spread(processes: Sequence[int], rank: int, word: _Word, seconds: float) -> _Word:
    if (size := len(processes)) == 1:
        return word
    with _one_at_a_time:
        route, sends, since = connect(processes, seconds), [], time.monotonic()
        if route in _absences:
            return word._replace(trouble=_absences[route])
        try:
            for distance in (1 << power for power in range((size - 1).bit_length())):
                sends += route.send_note(processes[other := (rank + distance) % size], word)
                if (note := route.read_note(processes[other := (rank - distance) % size], seconds)) is None:
                    raise RuntimeError("it has said farewell")
                word = _merged(word, rank, _Word(note[0], note[1], Trouble(*note[2]), note[3]), other)
            links.wait_for(sends, seconds)
        except RuntimeError:
            route.close()  # so that no other rank waits for this one
            is_late = time.monotonic() - since >= seconds
            late = f"did not join in {word.call} within {seconds:g} seconds"
            gone = f"has exited, died or given up, and did not join in {word.call}"
            _absences[route] = Trouble(ABSENCE, f"Rank {other} {late if is_late else gone}.")
            return word._replace(trouble=_absences[route])
    return word


def _merged(mine: _Word, rank: int, theirs: _Word, other: int) -> _Word:
    trouble = max(mine.trouble, theirs.trouble)
    if theirs.call == mine.call:
        facts = {name: fact if mine.facts.get(name, fact) == fact else None for name, fact in theirs.facts.items()}
        return mine._replace(trouble=trouble, facts=mine.facts | facts)
    if mine.is_offer or theirs.is_offer:
        return mine._replace(trouble=Trouble(DECLINED))
    calls = [f"rank {each} called {called}" for each, called in sorted([(rank, mine.call), (other, theirs.call)])]
    return mine._replace(trouble=max(trouble, Trouble(DIFFERENCE, f"The ranks differ: {', but '.join(calls)}.")))
