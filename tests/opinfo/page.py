"""Writes the tables of docs/operators.md from the suite's results."""

import collections
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- Written by `python tests/opinfo --write-docs` from here on. -->"


def _run(result):
    return result.dtype if result.check == "values" else result.check.replace("_", "-")


def summary(results):
    tallies = collections.defaultdict(collections.Counter)
    for result in results:
        tallies[f"{result.check.replace('_', '-')}, {result.dtype}"][result.verdict] += 1
    rows = ["| Check | Entries | Native | Fallback | Failing |", "|---|---|---|---|---|"]
    for run, tally in tallies.items():
        counts = [tally[verdict] for verdict in ("native", "fallback", "failed")]
        rows.append(f"| {run} | {sum(counts)} | {' | '.join(map(str, counts))} |")
    return "\n".join(rows)


def _table(results, heading, describe):
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.name, describe(result)].append(_run(result))
    rows = [
        f"| `{name}` | {', '.join(dict.fromkeys(runs))} | {text} |" for (name, text), runs in sorted(groups.items())
    ]
    return "\n".join([f"| Entry | Where | {heading} |", "|---|---|---|", *rows])


def write(results):
    results = [result for result in results if result.verdict != "skipped"]
    failed = [result for result in results if result.verdict == "failed"]
    fallen = [result for result in results if result.verdict == "fallback" and result.check != "errors"]
    native = sorted({result.name for result in results} - {result.name for result in failed + fallen})
    sections = {
        "Coverage": summary(results),
        "Unsupported, or different from the CPU": _table(failed, "Why", lambda r: r.excuse or "Not yet explained."),
        "Fallback": _table(fallen, "On the CPU", lambda r: ", ".join(f"`{op}`" for op in r.detail.split())),
        "Native": textwrap.fill(", ".join(f"`{name}`" for name in native), 120),
    }
    written = "".join(f"\n\n## {title}\n\n{text}" for title, text in sections.items())
    PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}{written}\n")
