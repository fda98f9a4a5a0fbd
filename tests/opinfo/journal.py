"""Keeps results in a file, a line of JSON each, so that a sweep can be resumed. A job's last line counts."""

import json
from dataclasses import asdict

from opinfo.suite import Result


def _settings(selection):
    """Those that a job's result depends on."""
    return {name: getattr(selection, name) for name in ("samples", "seed", "as_if_large", "padded")}


def read(path, selection):
    lines = map(json.loads, path.read_text().splitlines() if path and path.exists() else [])
    results = [Result(**line["result"]) for line in lines if line["settings"] == _settings(selection)]
    return list({result.job: result for result in results}.values())


def append(path, selection, result):
    with path.open("a") as file:
        file.write(json.dumps({"result": asdict(result), "settings": _settings(selection)}) + "\n")
