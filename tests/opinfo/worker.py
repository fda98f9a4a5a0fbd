"""Runs the jobs that a Selection names, in a process that may crash, and prints a line for each."""

import faulthandler
import gc
import json
import os
import re
import sys
import warnings
import zlib

import torch
from opinfo import checks
from opinfo.suite import RUNS, SECONDS_FOR_A_JOB, Selection

from torch_pjrt._trace import probe


def jobs(selection):
    for check, dtype in RUNS:
        if not re.search(selection.runs, f"{check}-{dtype}"):
            continue
        for name, entry in checks.entries().items():
            # By a hash, so that a slice stays the same when torch adds entries.
            is_in_slice = zlib.crc32(f"{name} {check} {dtype}".encode()) % selection.every == selection.shard
            if is_in_slice and re.search(selection.match, name) and checks.applies(entry, check, getattr(torch, dtype)):
                yield name, check, dtype


def main(selection, start):
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # LAPACK prints its complaints
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()
    if selection.as_if_large:
        probe.LARGEST_DUMMY = 0
    todo = list(jobs(selection))
    print(json.dumps(todo), file=channel)
    for name, check, dtype in todo[start:]:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_JOB, exit=True)
        verdict = checks.verdict(
            checks.entries()[name], check, getattr(torch, dtype), selection.samples, selection.seed
        )
        print(json.dumps(verdict), file=channel)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(Selection(**json.loads(sys.argv[1])), int(sys.argv[2]))
