"""A slice of the sweep, which TEST_SEED picks. `make chains` is the long form."""

import pytest
from chains import sweep
from chains.making import make_chain
from support import SEED


@pytest.mark.parametrize(
    ("compiler", "count"),
    [
        ("ours", 24),
        *(pytest.param(each, count, marks=pytest.mark.slow) for each, count in (("ours", 200), ("simplifying", 100))),
    ],
)
def test_slice(compiler, count):
    start = 1000 * SEED + count
    faults = sweep.faults(range(start, start + count), compiler)
    assert not [f"chain {seed}: {fault}\n{make_chain(seed)}" for seed, fault in faults]


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_it_finds_faults_when_the_guards_are_off():
    assert list(sweep.faults(range(100), "plain"))
