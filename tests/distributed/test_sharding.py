import copy

import pytest
import torch
from support import late

import torch_pjrt
from torch_pjrt import spmd


@pytest.fixture
def mesh():
    return spmd.Mesh((2, 2), ("x", "y"))


@pytest.mark.parametrize(
    ("spec", "shard"),
    [(("x", None), (4, 12)), (("y", "x"), (4, 6)), ((None, ("x", "y")), (8, 3)), ((None, None), (8, 12))],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to("xla"),
        lambda x: x.to("xla") * 1,
        lambda x: x.T.contiguous().T.to("xla"),
        lambda x: x.flatten().to("xla").view(8, 12),
        lambda x: (x.flatten().to("xla") * 1).view(8, 12),
    ],
    ids=["uploaded", "pending", "transposed", "reshaped", "pending-reshaped"],
)
def test_marking_changes_the_layout_and_nothing_else(mesh, make, spec, shard):
    values = torch.randn(8, 12, dtype=torch.float64)
    tensor = make(values)
    assert spmd.mark_sharding(tensor, mesh, spec) is tensor
    assert (spmd.layout(tensor).spec, spmd.layout(tensor).shard_shape) == (spec, shard)
    assert torch.equal(tensor.cpu(), values)


def test_writes_keep_the_sharding(mesh):
    values = torch.randn(8, 4)
    tensor = spmd.mark_sharding(torch.empty(8, 4, device="xla"), mesh, ("x", "y"))
    other = spmd.mark_sharding(torch.ones(8, 4, device="xla"), mesh, ("y", "x"))
    for write in (lambda: tensor.copy_(values), lambda: tensor.copy_(values), lambda: tensor[1:3].add_(other[:2])):
        write()
        assert spmd.layout(tensor).spec == ("x", "y")
    values[1:3] += 1
    assert torch.equal(tensor.cpu(), values)
    assert torch.equal(tensor.to("xla:3").cpu(), values)


def test_a_slice_is_sharded_through_its_base(mesh):
    tokens = torch.arange(40).view(8, 5).to("xla")
    inputs = spmd.mark_sharding(tokens[:, :-1], mesh, ("x", None))
    assert spmd.layout(inputs).shard_shape == (4, 4)
    tokens.zero_()
    assert inputs.sum().item() == 0
    with pytest.raises(ValueError, match="slice of a larger one"):
        spmd.mark_sharding(tokens[:4], mesh, ("x", None))


def test_gradients_flow_through_a_marked_activation_and_follow_their_parameter(mesh):
    weight, inputs = torch.randn(4, 8, requires_grad=True), torch.randn(6, 4)
    (inputs @ weight).tanh().sum().backward()
    sharded = spmd.mark_sharding(weight.detach().to("xla").requires_grad_(), mesh, ("y", None))
    hidden = spmd.mark_sharding((inputs.to("xla") @ sharded).tanh(), mesh, ("x", "y"))
    hidden.sum().backward()
    assert (spmd.layout(hidden).spec, spmd.layout(sharded.grad).spec) == (("x", "y"), ("y", None))
    torch.testing.assert_close(sharded.grad.cpu(), weight.grad)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, foreach=False),
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
        torch.optim.Adagrad,
    ],
    ids=["adamw", "fused", "momentum", "adagrad"],
)
def test_optimizer_state_follows_its_parameter_also_once_loaded(mesh, make):
    specs = [("x", "y"), ("y", None)]
    parameters = [spmd.mark_sharding(torch.nn.Parameter(torch.randn(4, 4).to("xla")), mesh, spec) for spec in specs]
    optimizer = make(parameters)
    for _ in range(2):
        (parameters[0] @ parameters[1]).sum().backward()
        optimizer.step()
        for parameter, spec in zip(parameters, specs):
            assert {spmd.layout(t).spec for t in optimizer.state[parameter].values() if t.ndim} == {spec}
        on_host = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict())
        optimizer.load_state_dict(on_host)


def test_random_numbers_do_not_depend_on_the_sharding(mesh):
    def draw(spec):
        torch.manual_seed(3)
        ones = torch.ones(8, 16, device="xla")
        if spec:
            spmd.mark_sharding(ones, mesh, spec)
        return torch.nn.functional.dropout(ones).cpu(), ones.uniform_().cpu()

    for spec in [("x", "y"), (None, ("y", "x"))]:
        torch.testing.assert_close(draw(spec), draw(None), rtol=0, atol=0)


def test_a_tensor_moves_to_another_mesh(mesh):
    values = torch.randn(8, 4)
    tensor = spmd.mark_sharding(values.to("xla"), mesh, ("x", "y"))
    line = spmd.mark_sharding(values.to("xla"), spmd.Mesh((4,), ("all",)), ("all", None))
    assert torch.equal((tensor + line).cpu(), 2 * values)
    spmd.mark_sharding(tensor, spmd.Mesh((2,), ("pair",), devices=[3, 1]), ("pair", None))
    assert torch.equal((tensor * 2).cpu(), 2 * values)
    with pytest.raises(RuntimeError, match=r"same devices.*\[3, 1\] and \[0, 1, 2, 3\]"):
        (tensor + line).cpu()
    assert torch.equal((line * 2).cpu(), 2 * values)


def test_an_index_out_of_range_is_found_on_a_mesh(mesh):
    indices = spmd.mark_sharding(late([0, 1, 2, 9]), mesh, ("x",))
    with pytest.raises(IndexError, match="9"):
        torch.nn.functional.embedding(indices, torch.ones(4, 2, device="xla")).cpu()


def test_layout_prints_each_part(mesh):
    tensor = spmd.mark_sharding(torch.zeros(8, 2, device="xla"), mesh, ("x", None))
    assert str(spmd.layout(tensor)).splitlines() == [
        "float32[8, 2] as ('x', None) on the mesh {'x': 2, 'y': 2}",
        "  [0:4, 0:2] on devices 0, 1",
        "  [4:8, 0:2] on devices 2, 3",
    ]
    assert str(spmd.layout(torch.zeros(3, device="xla:2"))) == "float32[3]\n  [0:3] on device 2"


def test_shard_module_takes_patterns_and_fsdp(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)).to("xla")
    untouched = copy.deepcopy(model)
    torch_pjrt.sync()
    spmd.shard_module(model, mesh, {"0.weight": ("y", None)}, fsdp="x")
    assert [spmd.layout(p).spec for p in model.parameters()] == [("y", "x"), ("x",), (None, "x"), (None,)]
    with pytest.raises(ValueError, match=r"'\*\.wieght' matches no parameter"):
        spmd.shard_module(untouched, mesh, {"*.wieght": ("y", None)})
    with pytest.raises(ValueError, match=r"1\.weight: dimension 0 .* size 3"):
        spmd.shard_module(untouched, mesh, {"*.weight": ("y", None)})
    assert all(spmd.layout(p).mesh is None for p in untouched.parameters())


def test_from_local_in_one_process_is_the_whole_tensor(mesh):
    values = torch.randn(4, 2).bfloat16()
    tensor, expected = spmd.from_local(values, mesh, (("x", "y"), None)), values.clone()
    values.zero_()
    assert spmd.layout(tensor).shard_shape == (1, 2)
    assert torch.equal(tensor.cpu(), expected)
    with pytest.raises(ValueError, match=r"size 3.* 2 parts"):
        spmd.from_local(torch.zeros(3), mesh, ("x",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((3,), ("x",)), r"\(3,\) takes 3 devices, but there are 4"),
        (((2, 2), ("x",)), "2 axes, but got 1 names"),
        (((2, 2), ("x", "x")), "distinct strings"),
        (((-2, -2), ("x", "y")), "positive"),
        (((2,), ("x",), [0, 4]), r"2 distinct devices of the 4, but got \[0, 4\]"),
    ],
)
def test_a_bad_mesh_names_the_sizes(arguments, message):
    with pytest.raises(ValueError, match=message):
        spmd.Mesh(*arguments)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (("x",), "2 dimensions, but the spec .* has 1 entries"),
        (("z", None), r"'z', which Mesh\(\(2, 2\), \('x', 'y'\)\) does not have"),
        (("x", "x"), "more than once"),
        ((None, ("x", "y")), "size 6, which does not divide into the 4 parts"),
    ],
)
def test_a_bad_spec_names_the_sizes(mesh, spec, message):
    with pytest.raises(ValueError, match=message):
        spmd.mark_sharding(torch.zeros(4, 6, device="xla"), mesh, spec)


def test_a_cpu_tensor_cannot_be_marked(mesh):
    with pytest.raises(ValueError, match="got one on cpu"):
        spmd.mark_sharding(torch.zeros(4), mesh, ("x",))


def test_unmarked_work_stays_on_one_device(mesh):
    spmd.mark_sharding(torch.ones(4, device="xla"), mesh, ("x",))
    torch_pjrt.sync()
    assert spmd.layout(torch.ones(4, device="xla") * 2).mesh is None
