"""Check the device against the CPU on PyTorch's operator database: python tests/opinfo [options]"""

import argparse
import sys
from dataclasses import fields, replace
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from opinfo import journal, page, suite  # noqa: E402


def main():
    parser = argparse.ArgumentParser(prog="python tests/opinfo", description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression on entries' names")
    runs = " ".join(f"{check}-{dtype}" for check, dtype in suite.RUNS)
    parser.add_argument("--runs", default="", help=f"a regular expression on: {runs}")
    parser.add_argument("--every", type=int, default=1, help="take one job in this many")
    parser.add_argument("--shard", type=int, default=0, help="which of those, from 0")
    parser.add_argument("--samples", type=int, default=suite.Selection.samples, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as-if-large", action="store_true", help="plan calls as those on large tensors are")
    parser.add_argument("--padded", action="store_true", help="bound the sizes of samples, and poison the padding")
    parser.add_argument("--jobs", "-j", type=int, default=1, help="how many worker processes")
    parser.add_argument("--results", type=Path, help="a file that keeps results; the jobs in it are not run again")
    parser.add_argument("--rerun", choices=["surprising", "all"], help="but run these of them again")
    parser.add_argument("--programs", type=Path, help="a folder that keeps compiled programs for later sweeps")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the tables in docs/operators.md")
    parser.add_argument("--verbose", "-v", action="store_true", help="also list fallbacks and expected failures")
    options = parser.parse_args()
    selection = suite.Selection(**{field.name: getattr(options, field.name) for field in fields(suite.Selection)})
    if options.write_docs and selection != suite.Selection():
        parser.error("--write-docs needs every job, with the default settings")

    known = {
        result
        for result in journal.read(options.results, selection)
        if not (options.rerun == "all" or (options.rerun == "surprising" and result.is_surprising))
    }
    results = []
    for result in suite.results(selection, options.jobs, known, options.programs):
        results.append(result)
        if options.results and result not in known:
            journal.append(options.results, selection, result)
        if result.is_surprising or (options.verbose and result.verdict in ("fallback", "failed")):
            is_listed = result.listed_in(suite.FAILURES + suite.FALLBACKS)
            note = " (expected.py lists something else)" if result.is_surprising and is_listed else ""
            print(f"{str(result)[:600]}{note}", flush=True)
        if options.verbose and result.padding not in ("", "all", "some"):
            print(f"{result.name} {result.check}-{result.dtype} was not bounded: {result.padding[:300]}", flush=True)
    surprises, seconds = sum(result.is_surprising for result in results), sum(result.cpu_seconds for result in results)
    print(f"{page.summary(results)}\n\n{len(results)} jobs, {surprises} surprising, {seconds:.0f} CPU-seconds")
    if options.padded:
        print(page.padding_summary(results))
    if options.write_docs:
        page.write(results, journal.read(options.results, replace(selection, as_if_large=True)))
    return int(not results or surprises > 0)


sys.exit(main())
