"""The CTC loss, attention and the transformer modules."""

import copy

import pytest
import torch
from support import assert_matches_cpu
from torch import nn
from torch.nn import functional as F

import torch_pjrt

TARGETS = torch.tensor([[1, 1, 2], [3, 2, 1], [1, 1, 1]])


def test_ctc_with_an_empty_and_an_impossible_target():
    def losses(x, targets):
        return F.ctc_loss(x.log_softmax(2), targets, [6, 4, 3], [3, 0, 3], reduction="none", zero_infinity=True)

    assert_matches_cpu(losses, torch.randn(6, 3, 4), TARGETS, grad=True)


def test_other_ctc_lengths_need_no_new_program():
    log_probs = torch.randn(6, 3, 4).log_softmax(2)
    for lengths in ([6, 5, 6], [3, 2, 1]), ([4, 6, 5], [1, 2, 2]):
        found = F.ctc_loss(log_probs.to("xla"), TARGETS.to("xla"), *lengths).cpu()
        torch.testing.assert_close(found, F.ctc_loss(log_probs, TARGETS, *lengths))
    assert torch_pjrt.metrics().compiles == 1


def test_ctc_refuses_a_length_beyond_the_input():
    with pytest.raises(RuntimeError, match="at most 6, but got value 7"):
        F.ctc_loss(torch.zeros(6, 3, 4, device="xla"), TARGETS.to("xla"), [6, 7, 6], [1, 1, 1])


def test_grouped_attention_with_a_fully_masked_row():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    mask = torch.tensor([[True, False, True], [False] * 3])
    assert_matches_cpu(attend, torch.randn(1, 4, 2, 8), *torch.randn(2, 1, 2, 3, 8), mask, grad=True)


def test_attention_dropout_zeroes_or_rescales_each_weight():
    zeros, identity = torch.zeros(1, 32, 32, device="xla"), torch.eye(32, device="xla")[None]
    weights = F.scaled_dot_product_attention(zeros, zeros, identity, dropout_p=0.75).cpu()
    assert weights.unique().tolist() == [0, 4 / 32]
    assert 0.7 < (weights == 0).float().mean() < 0.8


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_inference_with_padding():
    """On the CPU, this takes fused kernels and nested tensors."""
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    padding = torch.arange(4) >= torch.tensor([[4], [2]])

    def run(source, target, padding, causal):
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": causal}
        return copy.deepcopy(model).to(source.device)(source, target, **masks)

    with torch.no_grad():
        assert_matches_cpu(
            run, torch.randn(2, 4, 8), torch.randn(2, 3, 8), padding, model.generate_square_subsequent_mask(3)
        )
