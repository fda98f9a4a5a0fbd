"""Lower, and with a compiler also compile, the device's programs for an accelerator that is not there."""

import argparse
import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])
os.environ["JAX_PLATFORMS"] = "cpu"  # before JAX is imported, or it would start any accelerator that it finds

import jax  # noqa: E402
from accelerators import isolation, sweep  # noqa: E402
from accelerators.compilers import Target  # noqa: E402
from opinfo import journal, suite  # noqa: E402


def parse():
    parser = argparse.ArgumentParser(prog="python tests/accelerators", description=__doc__)
    parser.add_argument("platform", choices=["tpu", "cuda"])
    parser.add_argument("--compiler", help="the folder that libtpu or CUDA's plugin is installed in")
    reports = ["beside-jax", "8b", "8b-checkpointed", "fully-shard"]
    parser.add_argument("--llama", choices=reports, help="print this report, and run no jobs")
    parser.add_argument("--topology", help="of the chips, by default v5e:2x2 or 1x1x8")
    parser.add_argument("--match", default="", help="a regular expression on the names of entries and programs")
    parser.add_argument("--runs", default=sweep.RUNS, help="one on runs, such as values-int64 or programs-models")
    parser.add_argument("--every", type=int, default=1, help="take one of OpInfo's jobs in this many")
    parser.add_argument("--jobs", "-j", type=int, default=1, help="how many worker processes")
    parser.add_argument("--results", type=Path, help="a file that keeps results; only its faults are run again")
    options = parser.parse_args()
    if options.llama and not options.compiler:
        parser.error("--llama needs --compiler")
    if options.compiler and options.platform == "tpu" and not isolation.library_in(options.compiler).exists():
        parser.error(f"there is no {isolation.library_in(options.compiler)}")
    return options


def start_compiler(target):
    """Later, a compiler that does not start would look like one that refuses every op."""
    name = "libtpu" if target.platform == "tpu" else "CUDA's plugin"
    jax.config.update("jax_num_cpu_devices", target.chips)
    try:
        print(f"Compiling for {len(target.devices)} chips of {target.devices[0].device_kind}", flush=True)
    except (RuntimeError, NotImplementedError) as error:
        sys.exit(f"{name} in {target.compiler} does not start for {target.layout}: {error}")


def main():
    options = parse()
    target = Target(options.platform, options.compiler, options.topology)
    if target.compiler and target.platform == "tpu" and not isolation.is_isolated():
        return isolation.run_isolated([sys.executable, *sys.argv])
    if target.compiler and target.platform == "cuda" and "ACCELERATOR_TARGET" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | target.as_variables())
    if target.compiler:
        start_compiler(target)
    if options.llama:
        from accelerators import llama

        return llama.REPORTS[options.llama](target)
    selection = suite.Selection(options.match, options.runs, options.every, samples=1)
    known = {result for result in journal.read(options.results, selection) if not sweep.is_fault(result)}
    results = []
    for result in sweep.results(target, selection, options.jobs, known):
        results.append(result)
        if options.results and result not in known:
            journal.append(options.results, selection, result)
        if sweep.is_fault(result) or result.verdict == "fallback":
            print(str(result)[:600], flush=True)
    counts, faults = sweep.tally(results), sum(map(sweep.is_fault, results))
    short = sweep.shortfalls(counts) if options.every == 1 and not options.match else []
    compiled = f"compiled for {target.layout}" if target.compiler else "not compiled"
    print(f"\nLowered for {target.platform}, and {compiled}:\n\n{sweep.table(counts)}\n\n{faults} faults")
    if short:
        print("Too few are native in", ", ".join(short))
    return int(not results or faults > 0 or bool(short))


sys.exit(main())
