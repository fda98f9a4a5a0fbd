"""A bad index from the host raises in its own call, and a good one costs no check."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._record import recorder
from torch_pjrt._shim import native

# Each indexes an axis of 5 with 3 indices.
OPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding with a largest norm": lambda x, i: F.embedding(i, x.clone(), max_norm=1.0),
    "embedding_bag": lambda x, i: F.embedding_bag(i, x, torch.tensor([0, 2]).to(i.device)),
    "subscript": lambda x, i: x[i],
    "second subscript": lambda x, i: x.t()[i * 0, i],
    "subscript on the host": lambda x, i: x[i.cpu()],
    "assignment": lambda x, i: x.clone().index_put_((i,), x[:3]),
    "index_select": lambda x, i: x.t().index_select(-1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2),
    "take": lambda x, i: x[:, 0].take(i),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(3, 3)),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 7.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "cross_entropy": lambda x, i: F.cross_entropy(x.t(), i),
    "cross_entropy of images": lambda x, i: F.cross_entropy(x[None, :, :, None], i[None, :, None]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x.t(), i),
}
WAYS = {
    "as it is": lambda i: i,
    "a column": lambda i: torch.stack([i, i + 1000], 1)[:, 0],
    "from int32": lambda i: i.int().long(),
    "padded and shifted": lambda i: F.pad(i, (1, 1), value=-100)[1:-1].contiguous(),
    "joined and flipped": lambda i: torch.cat([i[:1], i[1:]]).flip(0),
    "counted on": lambda i: i - 1 + torch.ones_like(i),
    "written": lambda i: torch.zeros(9, dtype=i.dtype, device=i.device).index_put_((torch.arange(len(i)),), i)[:3],
    "in an order of the device's": lambda i: i[torch.rand(len(i), device=i.device).argsort()],
    "on another device": lambda i: i.to(f"xla:{torch.xla.device_count() - 1}").to(i.device),
}


def is_checked():
    return recorder.tape_for(0).has_checks


@pytest.mark.parametrize("name", OPS)
def test_each_op_raises_at_once_or_has_no_check(name):
    op, x = OPS[name], torch.randn(5, 3)
    for values in ([0, 4, 2], [0, -1, 2], [0, 5, 2], [0, -6, 2]):
        try:
            wanted = op(x, torch.tensor(values))
        except (IndexError, RuntimeError):
            with pytest.raises((IndexError, RuntimeError), match=f"index {values[1]} is out of bounds for size 5"):
                op(x.to("xla"), torch.tensor(values).to("xla"))
            assert not is_checked()
        else:
            found = op(x.to("xla"), torch.tensor(values).to("xla"))
            assert not is_checked()
            torch.testing.assert_close(found.cpu(), wanted)


@pytest.mark.parametrize("name", WAYS)
def test_the_host_follows_its_data(name):
    table = torch.randn(5, 2).to("xla")
    good, bad = (WAYS[name](torch.tensor(values).to("xla")) for values in ([0, 4, 2], [0, 9, 2]))
    executions = torch_pjrt.metrics().executions
    F.embedding(good, table)
    assert not is_checked() and torch_pjrt.metrics().executions == executions
    with pytest.raises(IndexError, match="index 9"):
        F.embedding(bad, table)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
@pytest.mark.parametrize("count", [10, native.MOST_MIRRORED + 1], ids=["small", "large"])
def test_labels_of_any_size_and_dtype(count, dtype):
    labels, scores = torch.randint(3, (count,)).to(dtype), torch.randn(count, 3)
    labels[1] = 255
    assert_matches_cpu(lambda x, y: F.cross_entropy(x, y.long(), ignore_index=255), scores, labels)
    labels[-1] = 3
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        F.cross_entropy(scores.to("xla"), labels.to("xla").long(), ignore_index=255)


def test_a_marker_among_many_labels_needs_no_read():
    labels = torch.randint(3, (2, native.MOST_MIRRORED))
    labels[0, 5] = -100
    shifted = F.pad(labels.to("xla"), (0, 1), value=-100)[:, 1:].reshape(-1)
    F.cross_entropy(torch.zeros(len(shifted), 3, device="xla"), shifted)
    assert not is_checked() and torch_pjrt.metrics().downloads == 0


def test_columns_in_an_order_of_the_devices_are_read_once():
    rows = torch.stack([torch.randint(size, (20,)) for size in (3, 50, 900)], 1).to("xla")
    batch = rows[torch.randperm(20, device="xla")]
    for column, size in enumerate((3, 50, 900)):
        F.embedding(batch[:, column], torch.ones(size, 2, device="xla"))
    assert not is_checked() and torch_pjrt.metrics().downloads == 1


MADE = {
    "argmax": (lambda x: x.argmax(1), 7),
    "max": (lambda x: x.max(0).indices, 4),
    "topk": (lambda x: x.topk(2).indices, 7),
    "argsort": (lambda x: x.argsort(0), 4),
    "randint": (lambda x: torch.randint(2, 6, (9,), device="xla"), 6),
    "randperm": (lambda x: torch.randperm(5, device="xla"), 5),
    "clamp": (lambda x: (x * 99).long().clamp(0, 8), 9),
    "remainder": (lambda x: (x * 99).long() % 3, 3),
    "comparison": (lambda x: (x > 0).long(), 2),
    "count": (lambda x: (x > 0).cumsum(1), 8),
    "arithmetic": (lambda x: 20 - x.argmax(1) * 2 + x.argmin(1), 27),
    "choice": (lambda x: torch.where(x[:, 0] > 0, x.argmax(1), 2), 7),
}


@pytest.mark.parametrize("name", MADE)
def test_the_range_of_what_the_device_makes_is_known_and_tight(name):
    make, size = MADE[name]
    index = make(torch.randn(4, 7).to("xla"))
    assert 0 <= index.min().item() <= index.max().item() < size
    torch.ones(size, device="xla")[index]
    assert not is_checked()
    torch.ones(size - 1, device="xla")[index]
    assert is_checked()
    try:
        torch_pjrt.sync(wait=True)
    except IndexError as error:
        assert f"index {size - 1} is out of bounds" in str(error)


STEPS = [
    lambda r, a, b: a + r.randint(-9, 9),
    lambda r, a, b: a * r.randint(-3, 3),
    lambda r, a, b: r.randint(-9, 9) - a,
    lambda r, a, b: torch.add(a, b, alpha=r.randint(-2, 2)),
    lambda r, a, b: torch.sub(a, b, alpha=r.randint(-2, 2)),
    lambda r, a, b: a * b,
    lambda r, a, b: a.clamp(r.choice([None, -3, 4]), r.randint(-5, 20)),
    lambda r, a, b: a.clamp_min(r.randint(-5, 5)),
    lambda r, a, b: r.choice([torch.maximum, torch.minimum])(a, b),
    lambda r, a, b: a % r.choice([-4, 3, 9]),
    lambda r, a, b: a.cumsum(0),
    lambda r, a, b: torch.add(a.char() + 100, b.char() + 100, out=torch.empty_like(a)),
    lambda r, a, b: a.byte().maximum(torch.tensor(-1).to(a.device)).long(),
    lambda r, a, b: (a * 40).to(r.choice([torch.int8, torch.uint8, torch.bool])).long(),
    lambda r, a, b: a.clone().view(torch.int32)[::2].long(),
    lambda r, a, b: torch.where(a > b, a, b - 1),
    lambda r, a, b: a.masked_fill(b > 2, r.randint(-9, 30)),
    lambda r, a, b: (a[1:3].fill_(r.randint(-9, 30)), a)[1],
    lambda r, a, b: (a[:2].copy_(b[-2:].clone()), a)[1],
    lambda r, a, b: a.add_(b.clone()),
    lambda r, a, b: (a[::2].neg_(), a)[1],
    lambda r, a, b: torch.cat([a, b])[::2].contiguous(),
]


@pytest.mark.cpu_platform
@pytest.mark.parametrize("seed", range(4))
def test_no_bad_index_is_taken_for_good(seed, replayed):
    verdicts = set()
    for trial in range(150):

        def make(device, r):
            data = torch.randn(2, 6, 9, generator=torch.Generator().manual_seed(r.getrandbits(32)))
            values = [data[0].to(device).argmax(1), data[1].argmax(1).to(device)]
            for _ in range(r.randint(1, 4)):
                values.append(r.choice(STEPS)(r, values[-1], r.choice(values)))
            return values[-1]

        wanted, index = (make(device, random.Random(1000 * seed + trial)) for device in ("cpu", "xla"))
        size = max(1, int(wanted.max()) + trial % 2)
        is_good = bool(((wanted >= 0) & (wanted < size)).all())
        try:
            torch.ones(size, device="xla").index_select(0, index)
            verdict = "checked" if is_checked() else "good"
        except IndexError:
            verdict = "bad"
        assert verdict in ("checked", "good" if is_good else "bad"), (trial, wanted)
        verdicts.add(verdict)
        recorder.tape_for(0).cut()  # nothing needs to run
    assert verdicts == {"checked", "good", "bad"}


def test_a_write_that_a_failure_held_back_is_not_believed():
    index, uploaded, table = torch.tensor([9]).to("xla"), torch.tensor([3]).to("xla"), torch.ones(4).to("xla")
    with pytest.raises(IndexError):
        index.copy_(torch.ones(2, dtype=torch.int64).to("xla")[table[:1].long() * 7])
        torch_pjrt.sync(wait=True)
    with pytest.raises(IndexError, match="index 9"):
        table[index].cpu()
    table[uploaded]
    assert not is_checked()


def test_a_region_is_not_cut_to_look_at_an_index():
    rows = torch.tensor([[0, 99], [1, 99]]).to("xla")
    with torch_pjrt.compile(full_graph=True):
        found = torch.arange(2.0, device="xla")[rows[torch.randperm(2, device="xla")][:, 0]]
        with pytest.raises(IndexError):
            torch.ones(2, device="xla")[rows[:, 1]]
    assert sorted(found.tolist()) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True], ids=["plain", "compiled"])
def test_a_llamas_steady_step_has_no_check(is_compiled, state):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, use_cache=False, **sizes)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model, backend="pjrt") if is_compiled else model

    def step(tokens, labels):
        forward(tokens.to("xla"), labels=labels.to("xla")).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    tokens = torch.randint(20, (2, 6))
    for _ in range(2):
        step(tokens, tokens)
    torch_pjrt.sync(wait=True)
    assert any(program.graph.has_update for program in state.programs.values())
    assert not any(program.interface.checks for program in state.programs.values())
    for bad in ((tokens + 20, tokens), (tokens, tokens + 20)):
        with pytest.raises(IndexError):
            forward(bad[0].to("xla"), labels=bad[1].to("xla"))
