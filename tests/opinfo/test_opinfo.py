"""A slice of the OpInfo jobs, which the commit picks. `python tests/opinfo` runs them all."""

import sys

import pytest
from opinfo import suite
from support import commit_seed

SLICES = {"small": (8, False), "planned as if large": (17, True)}  # one job in how many, and whether as if large


@pytest.mark.parametrize("name", SLICES)
def test_slice(name, capsys):
    (every, as_if_large), seed = SLICES[name], commit_seed()
    # The seed picks jobs and never samples, so that no slice can fail while the whole sweep passes.
    selection = suite.Selection(every=every, shard=seed % every, as_if_large=as_if_large)
    command = f"python tests/opinfo --every {every} --shard {selection.shard}{' --as-if-large' * as_if_large}"
    announcement = f"TEST_SEED={seed} picks `{command}`"
    with capsys.disabled():
        print(f"\n{announcement}", file=sys.stderr)  # pytest-xdist drops its workers' standard output
    results = list(suite.results(selection))
    surprises = [str(result)[:600] for result in results if result.is_surprising]
    assert not surprises, "\n".join([announcement, *surprises])
    assert sum(result.verdict == "skipped" for result in results) < len(results) / 4
