"""Attention in programs that the device has padded. The padding holds NaN, and True in masks."""

import collections
import functools

import forced_padding
import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_pjrt
from torch_pjrt._platforms.cpu import flash as cpu_flash
from torch_pjrt._platforms.cpu import library
from torch_pjrt._platforms.cpu import threads as cpu_threads


@pytest.fixture
def outcomes(state, monkeypatch):
    forced_padding.install(monkeypatch.setattr)
    monkeypatch.setattr(forced_padding, "outcomes", collections.Counter())
    return forced_padding.outcomes


@pytest.fixture
def steady_heads(monkeypatch):
    """Libraries take no other sizes that vary than the batch and the lengths, which are odd here."""
    choices = forced_padding._choices
    monkeypatch.setattr(forced_padding, "_choices", lambda job: [{n for n in each if n % 2} for each in choices(job)])


def operands(queries, keys, mask):
    tensors = [torch.randn(3, 4, queries, 8), torch.randn(3, 2, keys, 8), torch.randn(3, 2, keys, 8)]
    masks = {
        "boolean": [torch.rand(3, 1, queries, keys) < 0.6],
        "additive": [torch.randn(1, 4, queries, keys)],
        "by query": [torch.rand(1, 1, queries, 1) < 0.6],
    }
    return tensors + masks.get(mask, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "queries", "keys", "mask"),
    [(256, 5, 7, "additive"), (8, 1, 21, None), (8, 19, 29, "causal"), (8, 21, 13, "additive"), (8, 13, 21, "boolean")],
)
def test_in_plain_xla(side, queries, keys, mask, outcomes, change_platform):
    change_platform(attention_tile_side=side)

    def attend(*tensors):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if tensors[0].is_xla else SDPBackend.MATH):
            return F.scaled_dot_product_attention(*tensors, is_causal=mask == "causal", enable_gqa=True)

    assert_matches_cpu(attend, *operands(queries, keys, mask), grad=True)
    assert set(outcomes) == {"all"}


@pytest.mark.cpu_platform
@pytest.mark.parametrize(
    ("queries", "keys", "mask", "threads"),
    [
        (1, 11, None, 1),
        (11, 11, "causal", 2),
        (11, 7, "causal", 1),
        (7, 11, "boolean", 2),
        (7, 11, "by query", 1),
        (9, 13, "boolean", 32),  # enough to share out the rows
    ],
)
def test_in_the_cpus_kernel(queries, keys, mask, threads, outcomes, steady_heads, monkeypatch):
    calls, run = [], library.run
    monkeypatch.setattr(cpu_threads, "count", lambda: threads)
    monkeypatch.setattr(library, "LEAST_FLOPS_OF_A_PIECE", 1)
    monkeypatch.setattr(cpu_flash, "LEAST_ROWS", 2)
    monkeypatch.setattr(cpu_flash, "LEAST_FLOPS", 0)
    monkeypatch.setattr(library, "run", lambda *arguments: calls.append(arguments) or run(*arguments))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=mask == "causal", enable_gqa=True)
    assert_matches_cpu(attend, *operands(queries, keys, mask), grad=True)
    assert set(outcomes) == {"all"}
    assert len(calls) == 2


@pytest.mark.slow
def test_dropout_is_that_of_the_exact_program(small_tiles, state, request):
    def attend():
        state.programs.clear()
        torch.manual_seed(1)
        tensors = [x.to("xla").requires_grad_() for x in operands(17, 23, None)]
        out = F.scaled_dot_product_attention(*tensors, dropout_p=0.3, enable_gqa=True)
        return [x.cpu() for x in (out, *torch.autograd.grad(out, tensors, out))]

    exact, outcomes = attend(), request.getfixturevalue("outcomes")
    torch.testing.assert_close(attend(), exact)
    assert set(outcomes) == {"all"}


def test_a_growing_cache_shares_programs(state):
    key, value, queries = torch.randn(2, 2, 40, 8), torch.randn(2, 2, 40, 8), torch.randn(24, 2, 4, 1, 8)

    def decode(key, value, queries):
        outs = []
        for query in queries:
            query = query.to(key.device)
            key, value = torch.cat([key, query[:, :2]], 2), torch.cat([value, query[:, 2:]], 2)
            outs.append(F.scaled_dot_product_attention(query, key, value, enable_gqa=True).cpu())
        return outs

    torch.testing.assert_close(decode(key.to("xla"), value.to("xla"), queries), decode(key, value, queries))
    assert torch_pjrt.metrics().compiles <= 5 and torch_pjrt.metrics().padded_runs >= 20


@pytest.mark.slow
def test_jagged_batches_share_programs(state, small_tiles):
    for lengths in [(3 + n, 9, 5 + 2 * n, *[2] * (n % 2)) for n in range(5)]:
        rows = [torch.randn(length, 2, 8) for length in lengths]
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        x = torch.nested.nested_tensor_from_jagged(torch.cat(rows).to("xla"), offsets.to("xla")).transpose(1, 2)
        found = F.scaled_dot_product_attention(x, x, x, is_causal=True).values().cpu()
        expected = [F.scaled_dot_product_attention(*[row.transpose(0, 1)] * 3, is_causal=True) for row in rows]
        torch.testing.assert_close(found, torch.cat(expected, 1))
    assert torch_pjrt.metrics().padded_runs >= 3
