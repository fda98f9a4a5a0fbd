"""Run the tests, OpInfo and the benchmarks on one GPU, and write a report. It installs and downloads nothing.

Each part is one command, which is stopped after nine minutes. Parts that have passed on the same code are not
run again, so a run that was interrupted goes on where it was.
"""

import argparse
import configparser
import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS_FOR_A_PART = 540
OPINFO_PARTS = 24
OPINFO_RUNS = "^(values-(float32|bfloat16)|gradients-float32|edges-float32)$"
WORKLOADS = ["llama_train", "gpt2_train", "resnet50_train", "bert_infer", "llama_generate"]
_NO_TEST_SELECTED = 5  # pytest's exit status


@dataclass(frozen=True)
class Part:
    name: str
    arguments: tuple[str, ...]  # Python's
    reported: str = "."  # a regular expression on the lines of its output
    runs_alone: bool = False


def parts_for(platform):
    yield Part("machine", ("-m", "torch_pjrt", "info"), runs_alone=True)  # it builds the shim for the others
    for path in sorted((ROOT / "tests").rglob("test_*.py")):
        name = "-".join(path.relative_to(ROOT).with_suffix("").parts).replace("test_", "")
        if name != "tests-opinfo-opinfo":  # a slice of what follows
            arguments = ("-m", "pytest", "-q", "-rfE", "--tb=short", "-m", "not pretrained", str(path))
            yield Part(name, arguments, r"^(FAILED|ERROR|\d+ \w+.* in \d)")
    for shard in range(OPINFO_PARTS):
        selection = ("--runs", OPINFO_RUNS, "--samples", "1", "--every", str(OPINFO_PARTS), "--shard", str(shard))
        yield Part(f"opinfo-{shard:02}", ("tests/opinfo", *selection, "--verbose"), r"^\S+ \w+-\w+: |^\d+ jobs")
    for name in WORKLOADS:
        yield Part(f"speed-{name}", ("benchmarks/card.py", name, "--baseline", platform), runs_alone=True)


def with_entry_points(folder):
    """Return a folder that announces the package's entry points, as an installation would."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entries = configparser.ConfigParser()
    entries.read_dict(project["entry-points"])
    (info := folder / "site" / "torch_pjrt-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (info / "entry_points.txt").open("w") as file:
        entries.write(file)
    return info.parent.resolve()


def environment_for(platform, folder):
    ours = [str(ROOT / "src"), str(with_entry_points(folder))]
    paths = os.pathsep.join(filter(None, [*ours, os.environ.get("PYTHONPATH")]))
    shared = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    chosen = {"JAX_PLATFORMS": platform, "TEST_PLATFORM": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return os.environ | shared | chosen


def stamp_of(platform):
    """What a result depends on."""
    digest = hashlib.sha256(" ".join([platform, *map(metadata.version, ["torch", "jax"])]).encode())
    for folder in ("src", "tests", "benchmarks", "examples"):
        for path in sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".h", ".cpp")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class Run:
    def __init__(self, part, folder, environment):
        self.part, self._output, self._start = part, folder / f"{part.name}.out", time.monotonic()
        self._errors = folder / f"{part.name}.err"
        with self._output.open("w") as output, self._errors.open("w") as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
            command = [sys.executable, *part.arguments]
            self._process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)

    def result(self):
        """None while it runs."""
        status, seconds = self._process.poll(), time.monotonic() - self._start
        if status is None and seconds < SECONDS_FOR_A_PART:
            return None
        self.stop()
        outcome = {0: "passed", _NO_TEST_SELECTED: "passed", None: "ran out of time"}.get(status, "failed")
        lines = [line[:300] for line in self._output.read_text().splitlines() if re.search(self.part.reported, line)]
        errors = self._errors.read_text(errors="replace").splitlines()[-3:] if outcome == "failed" else []
        return {"outcome": outcome, "seconds": round(seconds), "lines": lines + errors}

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its workers too
        self._process.wait()


def results_of(parts, jobs, folder, environment):
    """Each part's name and result, as it ends."""
    waiting, running = list(parts), []
    try:
        while waiting or running:
            is_shared = not any(part.runs_alone for part in [*waiting[:1], *(run.part for run in running)])
            if waiting and len(running) < (jobs if is_shared else 1):
                running.append(Run(waiting.pop(0), folder, environment))
            time.sleep(0.1)
            for run in list(running):
                if result := run.result():
                    running.remove(run)
                    yield run.part.name, result
    finally:
        for run in running:
            run.stop()


def report(platform, parts, results):
    passed = sum(result["outcome"] == "passed" for result in results.values())
    counts = f"Of {len(parts)} parts, {passed} passed, {len(results) - passed} did not"
    sections = [f"# torch-pjrt on the platform {platform}", f"{counts}, and {len(parts) - len(results)} have not run."]
    for name in (part.name for part in parts if part.name in results):
        outcome, seconds, lines = results[name].values()
        sections += [f"## {name}: {outcome}, in {seconds} s", "\n".join(["```", *lines, "```"])]
    return "\n\n".join(sections) + "\n"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=["cuda", "cpu"], default="cuda", help="cpu tries it out, at tiny sizes")
    parser.add_argument("--parts", default="", help="a regular expression on their names")
    parser.add_argument("--list", action="store_true", help="print those names, and run nothing")
    parser.add_argument("--jobs", "-j", type=int, default=min(8, max(1, len(os.sched_getaffinity(0)) // 2)))
    parser.add_argument("--folder", type=Path, default=ROOT / "gpu-report", help="for the report and the logs")
    options = parser.parse_args(arguments)
    first, *others = parts = list(parts_for(options.platform))
    chosen = [part for part in parts if re.search(options.parts, part.name)]
    if not chosen:
        parser.error(f"no part's name matches {options.parts!r}")
    if options.list:
        print(*(part.name for part in chosen), sep="\n")
        return 0
    options.folder.mkdir(parents=True, exist_ok=True)
    journal, page, stamp = options.folder / "results.json", options.folder / "report.md", stamp_of(options.platform)
    results = json.loads(journal.read_text()).get(stamp, {}) if journal.exists() else {}

    def is_due(part):
        return results.get(part.name, {}).get("outcome") != "passed"

    due = [first, *(part for part in others if part in chosen and is_due(part))]
    environment = environment_for(options.platform, options.folder)
    with contextlib.closing(results_of(due, options.jobs, options.folder, environment)) as found:
        for name, results[name] in found:
            journal.write_text(json.dumps({stamp: results}))
            page.write_text(report(options.platform, parts, results))
            print(f"{name}: {results[name]['outcome']}", flush=True)
            if is_due(first):
                sys.exit("\n".join(["The device does not start.", *results[name]["lines"][-3:]]))
    print(f"The report is {page}")
    return int(any(map(is_due, chosen)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running parts are stopped too
    sys.exit(main())
