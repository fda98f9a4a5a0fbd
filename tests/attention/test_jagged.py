"""Attention on jagged nested tensors, against each sequence by itself."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

import torch_pjrt

pytestmark = pytest.mark.usefixtures("small_tiles")


def jagged(values, offsets, lengths=None):
    offsets, lengths = (None if x is None else torch.tensor(x).to("xla") for x in (offsets, lengths))
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_sequences_of_other_lengths_than_their_keys(is_causal):
    queries, keys, options = [0, 3, 3, 15, 22], [0, 9, 11, 20, 26], {"is_causal": is_causal, "enable_gqa": True}

    def attend(query, key, value):
        if query.is_xla:
            out = F.scaled_dot_product_attention(
                jagged(query, queries), jagged(key, keys), jagged(value, keys), **options
            )
            assert torch_pjrt.metrics().downloads == 0
            return out.transpose(1, 2).values()
        sequences = query.tensor_split(queries[1:-1]), key.tensor_split(keys[1:-1]), value.tensor_split(keys[1:-1])
        outs = [
            F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in each), **options) for each in zip(*sequences)
        ]
        return torch.cat(outs, 1).transpose(0, 1)

    assert_matches_cpu(attend, torch.randn(22, 4, 6), torch.randn(26, 2, 6), torch.randn(26, 2, 3), grad=True)


def test_gaps_between_sequences_are_ignored():
    values = torch.randn(7, 2, 4).index_fill(0, torch.tensor([2, 6]), torch.nan)
    x = jagged(values.to("xla"), [0, 3, 7], [2, 3])
    found = F.scaled_dot_product_attention(x, x, x).unbind()
    expected = [F.scaled_dot_product_attention(*[part.transpose(0, 1)] * 3) for part in (values[:2], values[3:6])]
    torch.testing.assert_close(list(found), expected, check_device=False)


def test_errors():
    values = torch.ones(7, 2, 4).to("xla")
    x = jagged(values, [0, 3, 7])
    with pytest.raises(ValueError, match="Masks are not yet supported"):
        F.scaled_dot_product_attention(x, x, x, values)
    with pytest.raises(RuntimeError, match="do not fit each other"):
        F.scaled_dot_product_attention(x, *[jagged(values, [0, 7])] * 2)
    with pytest.raises(RuntimeError, match="the same offsets and lengths"):
        F.scaled_dot_product_attention(x, x, jagged(values, [0, 4, 7])).values().cpu()


@pytest.mark.slow
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", range(4), ids=["query", "key", "value", "gradient"])
@pytest.mark.parametrize("is_replayed", [False, pytest.param(True, marks=pytest.mark.cpu_platform)])
def test_what_is_not_finite_stays_in_its_sequence(is_replayed, spoiled, value, request):
    request.getfixturevalue("replayed") if is_replayed else None
    arrays = torch.randn(4, 17, 2, 8)
    arrays[spoiled, 4, 0, 3] = value
    offsets = torch.tensor([0, 3, 12, 17])
    leaves = [x.to("xla").requires_grad_() for x in arrays[:3]]
    on_device = offsets.to("xla")
    jagged = [torch.nested.nested_tensor_from_jagged(x, on_device).transpose(1, 2) for x in leaves]
    out = F.scaled_dot_product_attention(*jagged).transpose(1, 2).values()
    found = [out, *torch.autograd.grad(out, leaves, arrays[3].to("xla"))]
    for start, end in itertools.pairwise(offsets.tolist()):
        query, key, values = alone = [x[start:end].transpose(0, 1).requires_grad_() for x in arrays[:3]]
        own = (query @ key.mT * 8**-0.5).softmax(-1) @ values
        wanted = [own, *torch.autograd.grad(own, alone, arrays[3, start:end].transpose(0, 1))]
        for place, (ours, theirs) in enumerate(zip(found, wanted)):
            ours, theirs = ours[start:end].cpu(), theirs.transpose(0, 1)
            if start != 3 or place == 0:
                torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4)
            else:
                assert ours[:, 0].isfinite().all() == theirs[:, 0].isfinite().all() and ours[:, 1].isfinite().all()
