"""Run seeded chains of ops on the device, and compare each element with the CPU's.

A chain mixes two to five elementwise ops, casts, products, reductions and writes through overlapping views, with
gradients. Its inputs have 1 to 8 axes and up to 100,000 elements, in 15 dtypes, with NaN, infinite, huge, tiny and
constant data. Each element must equal the CPU's, or lie among what the CPU gives when its rounding is varied.
"""

import argparse
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from chains import sweep  # noqa: E402
from chains.making import make_chain  # noqa: E402

parser = argparse.ArgumentParser(prog="python tests/chains", description=__doc__)
parser.add_argument("--count", type=int, default=20_000)
parser.add_argument("--seed", type=int, default=0, help="that of the first chain. The others count on from it.")
parser.add_argument("--only", type=int, nargs="+", help="the seeds of single chains")
parser.add_argument("--jobs", "-j", type=int, default=1, help="how many worker processes")
parser.add_argument(
    "--compiler",
    choices=["ours", "simplifying", "plain"],
    default="ours",
    help="with XLA's simplifier on, as for a GPU or a TPU; or with none of the guards, to see the sweep find faults",
)
options = parser.parse_args()
seeds, count = options.only or range(options.seed, options.seed + options.count), 0
for seed, fault in sweep.faults(seeds, options.compiler, options.jobs):
    count += 1
    print(f"chain {seed}: {fault}", *str(make_chain(seed)).splitlines(), sep="\n    ", flush=True)
print(f"{len(seeds) - count} passed, {count} failed")
sys.exit(count > 0)
