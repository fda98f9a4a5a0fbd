"""A fixed slice of the OpInfo jobs. `python tests/opinfo` runs them all."""

import pytest
from opinfo import suite

SLICES = {
    "small": suite.Selection(every=40),
    "planned as if large": suite.Selection(
        runs="values-(float32|int64)|gradients", every=40, shard=1, as_if_large=True
    ),
}


@pytest.mark.parametrize("name", ["small", pytest.param("planned as if large", marks=pytest.mark.slow)])
def test_slice(name):
    results = list(suite.results(SLICES[name]))
    assert not [str(result) for result in results if result.is_surprising]
    assert sum(result.verdict == "native" for result in results) > 0.9 * len(results) > 0


def test_an_unexpected_pass_is_as_surprising_as_a_failure():
    def is_surprising(name, verdict):
        return suite.Result(name, "values", "float32", verdict, "").is_surprising

    assert is_surprising("add", "failed") and is_surprising("to_sparse", "native")
    assert not is_surprising("add", "native") and not is_surprising("to_sparse", "failed")
