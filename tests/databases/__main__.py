"""Runs torch's databases of modules and optimizers on the device, and compares the results with the CPU's.

It is a program of its own, as importing the databases changes torch's global settings.
"""

import argparse
import faulthandler
import gc
import os
import random
import re
import sys
import warnings
from pathlib import Path

SECONDS_FOR_A_JOB = 300


def main():
    parser = argparse.ArgumentParser(prog="python tests/databases", description=__doc__)
    parser.add_argument("--only", choices=["modules", "optimizers"])
    parser.add_argument("--match", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--samples", type=int, default=2, help="the most samples of each module in each mode")
    parser.add_argument("--count", type=int, help="run only this many jobs, drawn by the seed")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    sys.path[0] = str(Path(__file__).parents[1])
    os.environ.setdefault("TORCH_PJRT_MODE", "compile")  # or changing shapes may run on torch's own kernels
    gc.set_threshold(100_000)
    from databases import comparison, modules, optimizers

    warnings.simplefilter("ignore")
    databases = {"modules": modules.jobs(arguments.samples), "optimizers": optimizers.jobs()}
    jobs = [job for name, jobs in databases.items() if arguments.only in (None, name) for job in jobs]
    jobs = [job for job in jobs if re.search(arguments.match, job.name)]
    if arguments.count is not None:
        jobs = random.Random(arguments.seed).sample(jobs, min(arguments.count, len(jobs)))

    passed = 0
    faulthandler.enable()
    for job in jobs:
        print(job.name, end=": ", flush=True)  # first, so that a crash has a name
        faulthandler.dump_traceback_later(SECONDS_FOR_A_JOB, exit=True)
        try:
            comparison.check(job)
            print("passed")
            passed += 1
        except Exception as error:
            print(f"FAILED with {type(error).__name__}:", *str(error).split())
    print(f"{passed} of {len(jobs)} jobs passed")
    return not 0 < passed == len(jobs)


sys.exit(main())
