"""flex_attention, against the same scores written out."""

import pytest
import torch
from support import assert_matches_cpu
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import torch_pjrt

pytestmark = [
    pytest.mark.usefixtures("small_tiles"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


def written_out(query, key, value, score_mod, mask_mod):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * query.shape[3] ** -0.5
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *positions).where(mask_mod(*positions), -torch.inf)
    return torch._safe_softmax(scores, 3) @ value, scores


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_functions_of_learned_tensors(is_compiled):
    def attend(query, key, value, bias, cap, documents):
        def score_mod(score, batch, head, row, column):
            return (score / cap).tanh() * cap + bias[head, (row - column).abs()]

        def mask_mod(batch, head, row, column):
            return (documents[batch, row] == documents[batch, column]) & (row >= column)

        if not query.is_xla:
            out, scores = written_out(query, key, value, score_mod, mask_mod)
            return out, scores.logsumexp(3), scores.amax(3).detach()
        mask = create_block_mask(mask_mod, 2, None, 21, 21, device="xla", BLOCK_SIZE=4)
        function = torch.compile(flex_attention, fullgraph=True) if is_compiled else flex_attention
        wanted = AuxRequest(lse=True, max_scores=True)
        out, statistics = function(query, key, value, score_mod, mask, enable_gqa=True, return_aux=wanted)
        assert "stablehlo.while" in torch_pjrt.stablehlo(out)
        return out, statistics.lse, statistics.max_scores.detach()

    documents = torch.stack([torch.arange(21) // 9, torch.arange(21) // 14])
    tensors = torch.randn(2, 4, 21, 6), *torch.randn(2, 1, 2, 21, 6), torch.randn(4, 21), torch.tensor(2.0)
    assert_matches_cpu(attend, *tensors, documents, grad=True, rtol=1e-4, atol=1e-5)


def test_listed_blocks_under_autocast():
    """As in torch's compiled kernels, a block that is not listed is hidden. The first queries see nothing."""

    def attend(*tensors):
        if not tensors[0].is_xla:
            out, _ = written_out(*tensors, lambda score, *_: score, lambda b, h, i, j: (i >= 2) & (j >= 4))
            return out.bfloat16()
        counts, indices = torch.tensor([[[0, 1]]]).int(), torch.tensor([[[[0, 0, 0], [2, 0, 0]]]]).int()
        mask = BlockMask.from_kv_blocks(counts.to("xla"), indices.to("xla"), BLOCK_SIZE=2)
        with torch.autocast("xla", torch.bfloat16):
            return flex_attention(*tensors, block_mask=mask)

    assert_matches_cpu(attend, torch.randn(1, 2, 4, 8), *torch.randn(2, 1, 2, 6, 8), grad=True, rtol=3e-2, atol=3e-2)


def test_a_step_reuses_its_program_and_a_bad_index_raises():
    x, bias = torch.randn(1, 1, 5, 4).to("xla").requires_grad_(), torch.ones(5).to("xla")

    def step(shift):
        shift = torch.tensor(shift).to("xla")
        out = flex_attention(x, x, x, lambda score, b, h, i, j: score + bias[j + shift])
        return torch.autograd.grad(out.square().sum(), x)[0].cpu()

    first, compiles = step(0), torch_pjrt.metrics().compiles
    with pytest.raises(IndexError, match="the index 7, which is out of bounds"):
        step(3)
    assert torch.equal(step(0), first)
    assert torch_pjrt.metrics().compiles == compiles


def test_the_cpu_keeps_its_refusal():
    torch.xla.device_count()
    x = torch.ones(1, 1, 4, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex_attention(x, x, x)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_gradients_where_a_huge_number_hides_a_whole_row():
    def attend(query, key, value):
        if query.is_xla:
            return flex_attention(query, key, value, lambda score, b, h, i, j: score - 1e9 * (i == 2))
        return (query @ key.mT / 4 - 1e9 * (torch.arange(6) == 2)[:, None]).softmax(-1) @ value

    assert_matches_cpu(attend, *torch.randn(3, 1, 1, 6, 16), grad=True)
