"""Runs OpInfo jobs in worker processes, and judges them against what is expected.

Workers, since a crash should fail one job only, and since importing torch's test database
changes torch's global settings.
"""

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path

from opinfo.expected import FAILURES, FALLBACKS

SECONDS_FOR_A_JOB = 300
INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
RUNS = [
    *(("values", dtype) for dtype in ["float32", "float64", "bfloat16", "float8_e4m3fn", "complex64", "int64", "bool"]),
    *((check, "float32") for check in ["gradients", "in_place", "out", "strided", "channels_last", "errors"]),
    ("distribution", "float32"),
    *(("edges", dtype) for dtype in ["float32", "int64"]),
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
    padded: bool = False  # bound the sizes of each sample, and poison the padding


@dataclass(frozen=True)
class Result:
    name: str
    check: str
    dtype: str
    verdict: str  # "native", "fallback", "skipped", "failed" or "crashed"
    detail: str = ""  # the ops that fell back, or the error
    kind: str = "exact"  # or "random" or "uninitialized", where not all values can equal the CPU's
    cpu_seconds: float = 0.0
    padding: str = ""  # if it was asked for: whether "all" or "some" sizes were bounded, or why not. "" if it has none.

    def __str__(self):
        return f"{self.name} {self.check}-{self.dtype}: {self.verdict} {self.detail}"

    @property
    def job(self):
        return self.name, self.check, self.dtype

    def listed_in(self, table):
        """The last two columns of the rows of expected.py that name this job."""
        run = f"{self.check}-{self.dtype}"
        return {what: why for names, runs, what, why in table if self.name in names.split() and re.search(runs, run)}

    @property
    def excuse(self):
        """Why this job is expected to fail in the way that it did, if it is."""
        reasons = [why for error, why in self.listed_in(FAILURES).items() if re.search(error, self.detail)]
        return reasons[0] if reasons and self.verdict == "failed" else None

    @property
    def is_surprising(self):
        if self.verdict in ("native", "fallback"):
            return bool(self.listed_in(FAILURES)) or set(self.detail.split()) != set(self.listed_in(FALLBACKS))
        return self.verdict != "skipped" and self.excuse is None


class Worker:
    """A process that runs jobs one at a time, and is started again after a crash."""

    def __init__(self, selection, programs, module):
        self._selection, self._programs, self._module = selection, programs, module
        self._scratch = tempfile.TemporaryDirectory()
        self._cache = Path(self._scratch.name, "cache")
        self._start()

    def _start(self):
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        cache = str(self._cache) if self._programs else "off"
        settings = {"TORCH_PJRT_MODE": "compile", "TORCH_PJRT_CACHE": cache, "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-m", self._module, json.dumps(asdict(self._selection))]
        environment = {"JAX_PLATFORMS": "cpu", **os.environ, **settings}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process, self._jobs = subprocess.Popen(command, env=environment, **pipes), None

    def jobs(self):
        """All those of the selection. It waits until the process is ready."""
        if self._jobs is None:
            if not (listing := self.process.stdout.readline()):
                raise RuntimeError("the OpInfo worker did not start")
            self._jobs = [tuple(job) for job in json.loads(listing)]
        return self._jobs

    def run(self, job):
        if self.process.returncode is not None:
            self._start()
        self.jobs()
        if self._programs:  # a folder for each entry, as one cache holds fewer programs than the sweep has
            folder = Path(self._programs, job[0]).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            self._cache.unlink(missing_ok=True)
            self._cache.symlink_to(folder)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=self.process.stdin)
        if line := self.process.stdout.readline():
            return Result(*job, **json.loads(line))
        self._stop()
        return Result(*job, "crashed", f"or hung, with exit status {self.process.returncode}")

    def _stop(self):
        self.process.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.stdout.close()
        self.process.wait()

    def close(self):
        self._stop()
        self._scratch.cleanup()


def results(selection, workers=1, known=(), programs=None, module="opinfo.worker"):
    """A result for each job, as it ends. Those in `known` are not run again. Compiled programs go in `programs`."""
    known, idle = {result.job: result for result in known}, queue.SimpleQueue()

    def run(job):
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(contextlib.closing(Worker(selection, programs, module))) for _ in range(workers)]
        jobs = started[0].jobs()
        for worker in started:
            idle.put(worker)
        threads = ThreadPoolExecutor(workers)
        stack.callback(threads.shutdown, cancel_futures=True)
        running = [threads.submit(run, job) for job in jobs if job not in known]
        yield from (known[job] for job in jobs if job in known)
        yield from (future.result() for future in as_completed(running))
