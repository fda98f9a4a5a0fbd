"""Reductions, sorting and searching where OpInfo's samples do not reach: long inputs, ties and NaN."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_cpu

crowded = st.lists(st.sampled_from([nan, -nan, inf, -inf, 0.0, -0.0, 1.0, 2.0]), min_size=24, max_size=24)
quickly = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_sums_do_not_drift(dtype):
    x = (1 + torch.rand(1 << 21) / 8).to(dtype)
    for reduce in (torch.sum, torch.mean, torch.var, torch.linalg.vector_norm, lambda x: x.cumsum(0)[-1]):
        torch.testing.assert_close(reduce(x.to("xla")).cpu(), reduce(x.double()).to(dtype))


@quickly
@given(crowded)
def test_ties_and_nans_give_the_cpus_indices(values):
    def order(x):
        extremes = [x.max(1), x.min(1), x.argmax(), x.argmin(), x.cummax(1), x.cummin(1)]
        return [*extremes, x.sort(stable=True), x.sort(descending=True, stable=True), x.median(1), x.nanmedian(1)[0]]

    assert_matches_cpu(order, torch.tensor(values).view(3, 8))


@quickly
@given(crowded)
def test_topk_takes_the_earliest_of_a_tie(values):
    x = torch.tensor(values)
    for largest in (True, False):
        wanted = x.argsort(descending=largest, stable=True)[:10]
        assert x.to("xla").topk(10, largest=largest).indices.tolist() == wanted.tolist()


@quickly
@given(crowded, crowded)
def test_searching(edges, values):
    def search(edges, x):
        return [torch.searchsorted(edges, x), torch.bucketize(x, edges, right=True), torch.isin(x, edges[:9])]

    assert_matches_cpu(search, torch.tensor(edges).sort().values, torch.tensor(values))


def test_values_on_a_bins_edge():
    assert_matches_cpu(lambda x: [x.histc(10, 0, 1), x.histc(7), torch.histogram(x, 10)], torch.arange(101) / 100)


def test_a_histogram_of_infinite_range_raises():
    with pytest.raises(RuntimeError, match="not finite"):
        torch.tensor([1, inf], device="xla").histc().cpu()
