"""The rest of PyTorch gives the CPU's results on sharded tensors, and leaves them sharded."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._runtime import settings as variables

SPECS = [("x", "y"), ("y", None), (None, ("x", "y")), (None, None), None]
STEPS = {
    "add": lambda a, b: a + b,
    "matmul": lambda a, b: a @ b.T,
    "transpose": lambda a, b: a.T,
    "softmax": lambda a, b: a.softmax(0),
    "cumsum": lambda a, b: a.cumsum(1),
    "sort": lambda a, b: a.sort(0).values,
    "flip": lambda a, b: a.flip(0),
    "regroup": lambda a, b: a.reshape(2, 8).T.reshape(4, 4),
    "gather": lambda a, b: a[b.argmax(1)],
    "mask": lambda a, b: a + b[b > 0].sum(),
    "write rows": lambda a, b: (a[1:3].mul_(2), a)[1],
    "write diagonal": lambda a, b: (b.diagonal().copy_(a[0].clone()), a)[1],
    "read": lambda a, b: a * b[0, 0].item(),
}


@pytest.fixture(scope="module")
def mesh():
    return spmd.Mesh((2, 2), ("x", "y"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch_pjrt has compiled the same ops")
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.sampled_from(SPECS)), min_size=2, max_size=5), st.data())
def test_marks_never_change_a_result(mesh, program, data):
    spec_of_b = data.draw(st.sampled_from(SPECS[:-1]))

    def run(device):
        a, b = torch.randn(2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        a, b = a.to(device, copy=True), b.to(device, copy=True)
        if b.is_xla:
            spmd.mark_sharding(b, mesh, spec_of_b)
        for name, spec in program:
            a = STEPS[name](a, b)
            if spec and a.is_xla:
                spmd.mark_sharding(a, mesh, spec)
        return a, b

    results = run("xla")
    torch.testing.assert_close(results, run("cpu"), check_device=False)
    assert spmd.layout(results[1]).spec == spec_of_b


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


def specs_of(model):
    return [spmd.layout(parameter).spec for parameter in model.parameters()]


def marks_its_output(model, inputs, mark):
    return mark(model(inputs)).tanh()


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        marks_its_output,
        lambda *arguments: checkpoint(marks_its_output, *arguments, use_reentrant=False),
        lambda *arguments: torch.compile(marks_its_output, backend="pjrt")(*arguments),
    ],
    ids=["plain", "checkpointed", "compiled"],
)
def test_training_with_accumulation_and_clipping(mesh, forward):
    def train(model, forward, mark):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batches in torch.randn(5, 2, 8, 4, generator=torch.Generator().manual_seed(0)):
            for batch in batches:
                forward(model, mark(batch.to(model[0].weight.device)), mark).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            yield torch_pjrt.metrics().compiles

    expected = make_model()
    model = spmd.shard_module(copy.deepcopy(expected).to("xla"), mesh, fsdp="x")
    before = specs_of(model)
    list(train(expected, marks_its_output, lambda tensor: tensor))
    compiles = list(train(model, forward, lambda tensor: spmd.mark_sharding(tensor, mesh, ("x", None))))
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()), check_device=False)
    assert compiles[2] == compiles[-1]
    assert specs_of(model) == before


def test_state_dicts_and_casts(mesh):
    model, other = spmd.shard_module(make_model().to("xla"), mesh, fsdp="x"), make_model()
    before = specs_of(model)
    model.load_state_dict(other.state_dict())
    torch.save(model.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), "cpu"), other.state_dict())
    torch.testing.assert_close(copy.deepcopy(model).cpu().state_dict(), other.state_dict())
    assert specs_of(model) == specs_of(model.bfloat16()) == before


def test_changing_shapes_are_not_replayed_off_the_mesh(mesh, monkeypatch):
    monkeypatch.setattr(variables, "mode", "auto")
    for rows in range(2, 12, 2):
        tensor = spmd.mark_sharding(torch.ones(rows, device="xla") * 2, mesh, ("x",)).add_(1)
        assert (spmd.layout(tensor).spec, tensor.tolist()) == (("x",), [3] * rows)
