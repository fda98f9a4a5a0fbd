"""Deals chains out to worker processes, and outlives one that crashes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHAINS_OF_A_PROCESS = 500


def faults(seeds, compiler="ours", jobs=1):
    """Yield the seed and the description of each chain that goes wrong."""
    batches = [seeds[start : start + CHAINS_OF_A_PROCESS] for start in range(0, len(seeds), CHAINS_OF_A_PROCESS)]
    with ThreadPoolExecutor(jobs) as pool:
        for found in pool.map(lambda batch: list(_faults_in(list(batch), compiler)), batches):
            yield from found


def _faults_in(seeds, compiler):
    variables = {"TORCH_PJRT_MODE": "compile", "TORCH_PJRT_CACHE": "off", "TORCH_PJRT_PADDING": "off"}
    variables["JAX_PLATFORMS"] = os.environ.get("TEST_PLATFORM", "cpu")
    while seeds:
        done = subprocess.run(
            [sys.executable, "-m", "chains.worker", compiler],
            input=json.dumps(seeds),
            cwd=Path(__file__).parents[1],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        verdicts = [json.loads(line) for line in done.stdout.splitlines()]
        yield from ((seed, fault) for seed, fault in verdicts if fault)
        if len(verdicts) < len(seeds):
            yield seeds[len(verdicts)], f"the process ended with {done.returncode}: {done.stderr[-400:]}"
        seeds = seeds[len(verdicts) + 1 :]
