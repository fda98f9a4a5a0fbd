"""Runs OpInfo jobs in a worker process, and judges them against the expected failures.

A worker, since a crash should fail one job only, and since importing torch's test database
changes torch's global settings.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from opinfo.expected import FAILURES

SECONDS_FOR_A_JOB = 300
INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
RUNS = [
    *(("values", dtype) for dtype in ["float32", "float64", "bfloat16", "complex64", "int64", "bool"]),
    *((check, "float32") for check in ["gradients", "in_place", "out", "strided", "errors"]),
    *(("edges", dtype) for dtype in ["float32", "int64"]),
    ("values", "float8_e4m3fn"),
    *(("cuda_values", dtype) for dtype in [*INEXACT, "int8", "int16", "int32", "int64", "uint8", "bool"]),
    *(("cuda_gradients", dtype) for dtype in INEXACT),
]


@dataclass(frozen=True)
class Selection:
    match: str = ""  # a regular expression on entries' names
    runs: str = ""  # one on names such as "values-float32"
    every: int = 1  # take one job in this many
    shard: int = 0  # and which one
    samples: int = 2
    seed: int = 0
    as_if_large: bool = False  # plan each call as those on large tensors are planned


@dataclass(frozen=True)
class Result:
    name: str
    check: str
    dtype: str
    verdict: str
    detail: str

    def __str__(self):
        return f"{self.name} {self.check}-{self.dtype}: {self.verdict} {self.detail}"

    @property
    def excuse(self):
        """Why this job is expected to fail, if it is."""
        run = f"{self.check}-{self.dtype}"
        return next((why for names, runs, why in FAILURES if self.name in names.split() and re.search(runs, run)), None)

    @property
    def is_surprising(self):
        return self.verdict != "skipped" and (self.verdict == "failed") != (self.excuse is not None)


def results(selection):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"TORCH_PJRT_MODE": "compile", "TORCH_PJRT_CACHE": "off", "PYTHONPATH": os.pathsep.join(paths)}
    environment = {"JAX_PLATFORMS": "cpu", **os.environ, **settings}
    done, jobs = 0, None
    while jobs is None or done < len(jobs):
        command = [sys.executable, "-m", "opinfo.worker", json.dumps(asdict(selection)), str(done)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as worker:
            listing = worker.stdout.readline()
            if not listing:
                raise RuntimeError("the OpInfo worker did not start")
            jobs = json.loads(listing)
            for line in worker.stdout:
                yield Result(*jobs[done], *json.loads(line))
                done += 1
        if done < len(jobs):
            yield Result(*jobs[done], "failed", f"it crashed or hung, with exit status {worker.returncode}")
            done += 1
