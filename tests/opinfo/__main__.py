"""Check the device against the CPU on PyTorch's operator database: python tests/opinfo [options]"""

import argparse
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from opinfo import page, suite  # noqa: E402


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
    parser.add_argument("--write-docs", action="store_true", help="rewrite the tables in docs/operators.md")
    parser.add_argument("--verbose", "-v", action="store_true", help="also list fallbacks and expected failures")
    options = vars(parser.parse_args())
    write_docs, verbose = options.pop("write_docs"), options.pop("verbose")
    if write_docs and (options["match"] or options["every"] > 1):
        parser.error("--write-docs needs every entry")

    results = []
    for result in suite.results(suite.Selection(**options)):
        results.append(result)
        if result.is_surprising or (verbose and result.verdict in ("fallback", "failed")):
            note = " (but it is listed in expected.py)" if result.is_surprising and result.excuse else ""
            print(f"{str(result)[:600]}{note}", flush=True)
    print(page.summary(results))
    if write_docs:
        page.write(results)
    return int(not results or any(result.is_surprising for result in results))


sys.exit(main())
