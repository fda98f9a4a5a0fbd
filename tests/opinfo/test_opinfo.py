"""A slice of the OpInfo jobs, which TEST_SEED picks. `python tests/opinfo` runs them all."""

import sys

import pytest
from opinfo import suite
from support import SEED

# One job in so many.
SLICES = {
    "quick": (211, None),
    "small": (47, None),
    "planned as if large": (97, "as_if_large"),
    "padded": (113, "padded"),
}


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * (each != "quick")) for each in SLICES])
def test_slice(name, capsys):
    (every, option), seed = SLICES[name], SEED
    # The seed picks jobs and never samples, so that no slice can fail while the whole sweep passes.
    selection = suite.Selection(every=every, shard=seed % every, **({option: True} if option else {}))
    command = f"python tests/opinfo --every {every} --shard {selection.shard}"
    command += f" --{option.replace('_', '-')}" if option else ""
    announcement = f"TEST_SEED={seed} picks `{command}`"
    with capsys.disabled():
        print(f"\n{announcement}", file=sys.stderr)  # pytest-xdist drops its workers' standard output
    results = list(suite.results(selection))
    surprises = [str(result)[:600] for result in results if result.is_surprising]
    assert not surprises, "\n".join([announcement, *surprises])
    most_skipped = 1 / 2 if name == "quick" else 1 / 4  # the share in two dozen jobs is mostly chance
    assert sum(result.verdict == "skipped" for result in results) < most_skipped * len(results)
    if option == "padded":
        assert sum(result.padding in ("all", "some") for result in results) > len(results) / 2
