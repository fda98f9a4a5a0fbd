"""Lists the jobs that a Selection names, then runs each job that it reads, in a process that may crash."""

import faulthandler
import gc
import json
import os
import re
import sys
import time
import warnings
import zlib

gc.set_threshold(100_000)  # by default, collections take a sixth of the time of importing and tracing

import forced_padding  # noqa: E402
import torch  # noqa: E402
from opinfo import checks, database  # noqa: E402
from opinfo.suite import RUNS, SECONDS_FOR_A_JOB, Selection  # noqa: E402

from torch_pjrt._record.known_plans import known_plans  # noqa: E402
from torch_pjrt._record.probing import probe  # noqa: E402


def jobs(selection):
    for check, dtype in RUNS:
        if not re.search(selection.runs, f"{check}-{dtype}"):
            continue
        for name, entry in database.entries().items():
            # By a hash, so that a slice stays the same when torch adds entries.
            is_in_slice = zlib.crc32(f"{name} {check} {dtype}".encode()) % selection.every == selection.shard
            is_chosen = is_in_slice and re.search(selection.match, name)
            if is_chosen and database.applies(entry, check, getattr(torch, dtype)):
                yield name, check, dtype


def main(selection):
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # LAPACK prints its complaints
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    known_plans.get = lambda name: None  # programs may come from an earlier sweep, but each call is planned anew
    if selection.as_if_large:
        assert probe.LARGEST_DUMMY, "setting a name that the product does not read would test nothing"
        probe.LARGEST_DUMMY = 0
    if selection.padded:
        forced_padding.install(setattr)
    print(json.dumps(list(jobs(selection))), file=channel)
    for name, check, dtype in map(json.loads, sys.stdin):
        gc.freeze()  # or each collection walks through all the programs so far
        faulthandler.dump_traceback_later(SECONDS_FOR_A_JOB, exit=True)
        start, entry = time.process_time(), database.entries()[name]
        verdict = checks.verdict(entry, check, getattr(torch, dtype), selection.samples, selection.seed)
        faulthandler.cancel_dump_traceback_later()
        verdict["padding"] = min(
            forced_padding.outcomes, key=lambda each: {"all": 2, "some": 1}.get(each, 0), default=""
        )
        forced_padding.outcomes.clear()
        print(json.dumps({**verdict, "cpu_seconds": round(time.process_time() - start, 3)}), file=channel)


if __name__ == "__main__":
    main(Selection(**json.loads(sys.argv[1])))
