"""OpInfo's worker under the stand-in, with the programs as further jobs."""

import faulthandler
import gc
import json
import os
import re
import sys
import time
import traceback
import warnings
from unittest import mock

gc.set_threshold(100_000)  # by default, collections take a sixth of the time of importing and tracing

import torch  # noqa: E402
from accelerators.compilers import Target  # noqa: E402
from accelerators.programs import programs_for  # noqa: E402
from accelerators.stand_in import built, refused, standing_in_for  # noqa: E402
from opinfo import checks, database  # noqa: E402
from opinfo.suite import Selection  # noqa: E402
from opinfo.worker import jobs  # noqa: E402
from support import forget_programs  # noqa: E402

import torch_pjrt  # noqa: E402
from torch_pjrt._runtime import events  # noqa: E402

SECONDS_FOR_A_JOB = 1800  # a TPU's compiler takes minutes for a model


def run_program(program):
    forget_programs()
    torch_pjrt.reset_metrics()
    try:
        program()
        torch_pjrt.sync(wait=True)
        if refused:
            raise refused[0]
    except Exception as error:
        traceback.print_exc(limit=5, chain=False)
        return {"verdict": "failed", "detail": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    return {"verdict": "fallback" if torch_pjrt.metrics().fallbacks else "native"}


def main(selection, groups):
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Attention cannot use")
    torch.set_num_threads(1)
    programs = [(name, "programs", group) for group, named in groups.items() for name in named]
    chosen = [
        job for job in programs if re.search(selection.runs, "-".join(job[1:])) and re.search(selection.match, job[0])
    ]
    print(json.dumps([*jobs(selection), *chosen]), file=channel)
    for name, check, group in map(json.loads, sys.stdin):
        gc.freeze()  # or each collection walks through all the programs so far
        faulthandler.dump_traceback_later(SECONDS_FOR_A_JOB, exit=True)
        start = time.process_time()
        with mock.patch.object(events, "listeners", [(heard := []).append]):
            if check == "programs":
                verdict = run_program(groups[group][name])
            else:
                entry, dtype = database.entries()[name], getattr(torch, group)
                verdict = checks.verdict(entry, check, dtype, selection.samples, selection.seed)
        faulthandler.cancel_dump_traceback_later()
        if verdict["verdict"] == "fallback":
            verdict["detail"] = "; ".join(sorted({event.cause for event in heard if event.kind == "fallback"}))
        built.clear()
        refused.clear()
        print(json.dumps({**verdict, "cpu_seconds": round(time.process_time() - start, 3)}), file=channel)


if __name__ == "__main__":
    with standing_in_for(target := Target.from_variables()):
        main(Selection(**json.loads(sys.argv[1])), programs_for(target))
