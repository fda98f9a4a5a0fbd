"""Writes the tables of docs/operators.md from the suite's results."""

import collections
from pathlib import Path

from opinfo.expected import FALLBACKS
from opinfo.suite import RUNS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- Written by `python tests/opinfo --write-docs` from here on. -->"
COLUMNS = ["Native", "Native, random", "Native, uninitialized", "Fallback", "Failing"]


def _run(result):
    return result.dtype if result.check == "values" else result.check.replace("_", "-")


def _column(result):
    if result.verdict == "native":
        return "Native" if result.kind == "exact" else f"Native, {result.kind}"
    return "Fallback" if result.verdict == "fallback" else "Failing"


def _checked(results):
    checked = [result for result in results if result.verdict != "skipped"]
    return sorted(checked, key=lambda result: RUNS.index((result.check, result.dtype)))


def summary(results):
    tallies = collections.defaultdict(collections.Counter)
    for result in _checked(results):
        dtype = "dtypes that the CPU lacks" if result.check.startswith("cuda") else result.dtype
        tallies[f"{result.check.replace('_', '-')}, {dtype}"][_column(result)] += 1
    rows = [f"| Check | Jobs | {' | '.join(COLUMNS)} |", "|---|---|" + "---|" * len(COLUMNS)]
    for run, tally in tallies.items():
        rows.append(f"| {run} | {tally.total()} | {' | '.join(str(tally[column]) for column in COLUMNS)} |")
    return "\n".join(rows)


def _table(results, heading, describe):
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.name, describe(result)].append(_run(result))
    names = collections.defaultdict(list)
    for (name, text), runs in sorted(groups.items()):
        names[", ".join(dict.fromkeys(runs)), text].append(f"`{name}`")
    rows = [f"| {', '.join(each)} | {where} | {text} |" for (where, text), each in names.items()]
    return "\n".join([f"| Entry | Where | {heading} |", "|---|---|---|", *rows])


def _fallbacks(result):
    reasons = result.listed_in(FALLBACKS)
    return " ".join(f"`{op}`: {reasons.get(op, 'Not yet explained.')}" for op in result.detail.split())


def _totals(results):
    tally = collections.Counter(map(_column, _checked(results)))
    exact, random, blank, fallen, failed = map(tally.__getitem__, COLUMNS)
    return (
        f"Of {tally.total():,} jobs, {exact + random + blank:,} are native and agree with the CPU, {fallen} fall back "
        f"and {failed} differ.\nOf the native ones, {random} are random and {blank} are uninitialized, so that only "
        "their distribution or their layout is compared."
    )


def _as_if_large(results, as_if_large):
    if not as_if_large or summary(as_if_large) == summary(results):
        return ""
    return f"\n\nWith every call planned as if its tensors were large:\n\n{summary(as_if_large)}"


def write(results, as_if_large):
    results = _checked(results)
    failed, fallen = ([result for result in results if _column(result) == column] for column in ("Failing", "Fallback"))
    sections = {
        "Coverage": f"{_totals(results)}{_as_if_large(results, as_if_large)}",
        "Unsupported, or different from the CPU": _table(failed, "Why", lambda r: r.excuse or "Not yet explained."),
        "Fallback": _table(fallen, "On the CPU", _fallbacks),
    }
    written = "".join(f"\n\n## {title}\n\n{text}" for title, text in sections.items())
    PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}{written}\n")


def padding_summary(results):
    """An entry is bounded if, in each of its runs, every graph that has a size of 2 or more was."""
    outcomes = {}
    for result in results:
        if result.padding:
            outcomes.setdefault(result.name, set()).add(result.padding)
    bounded, wholly = (sum(each <= kinds for each in outcomes.values()) for kinds in ({"all", "some"}, {"all"}))
    share = bounded / max(1, len(outcomes))
    return f"{bounded} of {len(outcomes)} entries that run a program were bounded ({share:.1%}), {wholly} in every size"
