"""Runs jobs under the stand-in, and says how many of each kind the accelerator takes."""

import collections
import os
from unittest import mock

from opinfo import suite

RUNS = "^(values-(float32|bfloat16|int64)|gradients-float32|programs-.*)$"
LEAST_NATIVE = dict.fromkeys(["values-float32", "values-bfloat16", "gradients-float32"], 0.99)


def results(target, selection, workers=1, known=()):
    with mock.patch.dict(os.environ, target.as_variables(), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(target.chips)):
        yield from suite.results(selection, workers, known, module="accelerators.worker")


def is_fault(result):
    """An entry may fall back, or fail as it does on the CPU platform. A program may do neither."""
    if result.check == "programs":
        return result.verdict != "native"
    return result.verdict == "crashed" or (result.verdict == "failed" and result.excuse is None)


def tally(found):
    counts = collections.defaultdict(collections.Counter)
    for result in found:
        if result.verdict != "skipped":
            counts[f"{result.check}-{result.dtype}"][result.verdict] += 1
    return dict(sorted(counts.items()))


def shortfalls(counts):
    return [run for run, each in counts.items() if each["native"] < LEAST_NATIVE.get(run, 0) * each.total()]


def table(counts):
    verdicts = ["native", "fallback", "failed", "crashed"]
    rows = [["run", "jobs", *verdicts], ["---"] * 6]
    rows += [[run, each.total(), *(each[verdict] for verdict in verdicts)] for run, each in counts.items()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
