"""Counts how often one sequence of ops comes back in new shapes, to warn of it or to stop compiling it."""

import warnings
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from torch_pjrt._runtime import client, settings, source
from torch_pjrt._trace import differences
from torch_pjrt._trace.evaluation import Node
from torch_pjrt._trace.jobs import Job

SHAPES_BEFORE_REPLAY = 3
REPLAYS_BEFORE_COMPILE = 16
SHAPES_BEFORE_WARNING = 8
_MOST_FAMILIES, _MOST_SIGHTINGS = 256, 4096


@dataclass
class _Family:
    """The graphs that have the same ops, in any shapes."""

    compiled: set[int] = field(default_factory=set)
    latest: tuple[Node, ...] = ()
    sightings: Counter[int] = field(default_factory=Counter)


_families: OrderedDict[int, _Family] = OrderedDict()
_has_warned = False
is_replaying = False  # whether the last graph without a program was replayed


def _family_of(job: Job) -> _Family:
    ops = hash(tuple([plan.name for plan, _ in job.nodes]))
    _families[ops] = family = _families.pop(ops, None) or _Family()
    if len(_families) > _MOST_FAMILIES:
        _families.popitem(last=False)
    return family


def _shapes_of(job: Job) -> int:
    """Unlike the plans themselves, this stays the same after they were dropped and made again."""
    return hash(tuple([plan.fingerprint for plan, _ in job.nodes]))


def should_replay(job: Job) -> bool:
    """For a job that has no program: whether compiling one is unlikely to pay. Counts decide, so runs repeat."""
    global is_replaying
    if settings.mode != "auto" or client.platform() != "cpu" or job.options:
        return False
    family, shapes = _family_of(job), _shapes_of(job)
    if len(family.compiled) < SHAPES_BEFORE_REPLAY or shapes in family.compiled:
        is_replaying = False
        return False
    if len(family.sightings) > _MOST_SIGHTINGS:
        family.sightings.clear()
    family.sightings[shapes] += 1
    is_replaying = family.sightings[shapes] <= REPLAYS_BEFORE_COMPILE
    return is_replaying


def note_compile(job: Job) -> None:
    global _has_warned
    family = _family_of(job)
    previous, family.latest = family.latest, job.nodes
    if len(family.compiled) < _MOST_SIGHTINGS:
        family.compiled.add(_shapes_of(job))
    is_churning = len(family.compiled) >= SHAPES_BEFORE_WARNING and not family.sightings and previous != job.nodes
    if is_churning and not _has_warned and settings.mode != "eager":
        _has_warned = True
        cause, position = differences.between_nodes(previous, job.nodes)
        warnings.warn(
            f"torch_pjrt has compiled the same ops for {len(family.compiled)} different shapes or settings. The last "
            f"time, {cause}, at {source.describe(job.lines[position])}. Pad inputs to a few fixed sizes, or use a "
            "static KV cache. `with torch_pjrt.explain():` shows the cause of each compile.",
            stacklevel=2,
        )
