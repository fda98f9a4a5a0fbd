import collections

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import torch_pjrt
from torch_pjrt import spmd


def training_state(mesh, fsdp):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)).to("xla")
    if mesh:
        spmd.shard_module(model, mesh, fsdp=fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        "step": 0,
    }


def train(state):
    loss = state["model"](torch.linspace(-1, 1, 32).view(4, 8).to("xla")).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["schedule"].step()
    state["step"] += 1
    return loss.item()


@pytest.mark.parametrize("on_mesh", [True, False])
def test_training_resumes_on_another_mesh(tmp_path, on_mesh):
    saved = training_state(spmd.Mesh((4,), ("a",)), "a")
    train(saved)
    spmd.save(saved, tmp_path)
    resumed = training_state(spmd.Mesh((2, 2), ("x", "y")) if on_mesh else None, "y")
    spmd.load(resumed, tmp_path)
    weight = resumed["model"][0].weight
    for tensor in (weight, resumed["optimizer"].state[weight]["exp_avg"]):
        assert spmd.layout(tensor).spec == (("y", None) if on_mesh else None)
    assert resumed["step"] == 1
    assert [train(resumed) for _ in range(3)] == pytest.approx([train(saved) for _ in range(3)], rel=1e-4)


def test_parts_are_written_once_and_torch_can_read_them(tmp_path):
    values = torch.randn(6, 8).bfloat16().T
    tensor = spmd.mark_sharding(values.to("xla"), spmd.Mesh((2, 2), ("x", "y")), ("x", None))
    torch_pjrt.reset_metrics()
    spmd.save({"tensor": tensor, "count": torch.tensor(2**40).to("xla"), "none": torch.ones(0, device="xla")}, tmp_path)
    assert torch_pjrt.metrics().downloaded_bytes == values.nbytes + 8
    chunks = FileSystemReader(tmp_path / "version-1").read_metadata().state_dict_metadata["tensor"].chunks
    assert sorted((chunk.offsets, chunk.sizes) for chunk in chunks) == [((0, 0), (4, 6)), ((4, 0), (4, 6))]
    dcp_to_torch_save(tmp_path / "version-1", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert torch.equal(whole["tensor"], values)
    assert whole["count"] == 2**40
    target = {"tensor": torch.zeros(6, 8, dtype=torch.bfloat16).T.to("xla"), "count": torch.tensor(0).to("xla")}
    spmd.load(target, tmp_path)
    assert torch.equal(target["tensor"].cpu(), values)
    assert target["count"].item() == 2**40


def test_a_save_that_fails_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    tensor = spmd.mark_sharding(torch.ones(4, device="xla"), spmd.Mesh((4,), ("x",)), ("x",))
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        spmd.load({"tensor": tensor}, tmp_path)
    spmd.save({"tensor": tensor}, tmp_path)

    def disk_full(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="No space left"):
        patch.setattr(FileSystemWriter, "finish", disk_full)
        spmd.save({"tensor": tensor.add_(1)}, tmp_path)
    spmd.load({"tensor": tensor}, tmp_path)
    assert tensor.tolist() == [1] * 4
    spmd.save({"tensor": tensor}, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["version-3"]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    spmd.save({"a": torch.ones(4, device="xla"), "b": torch.ones(4, device="xla")}, tmp_path)
    kept = torch.zeros(4, device="xla")
    with pytest.raises(RuntimeError, match="Size mismatch"):
        spmd.load({"a": kept, "b": torch.zeros(5, device="xla")}, tmp_path)
    with pytest.raises(KeyError, match="lacks c"):
        spmd.load({"a": kept, "c": 0}, tmp_path)
    assert kept.tolist() == [0] * 4


def save_as_first_release(flat, folder):
    """It had names alone, and none of our checksums."""
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.save(flat, checkpoint_id=folder / "version-1", planner=dcp.DefaultSavePlanner(flatten_state_dict=False))


def full(value, *shape, dtype=None):
    return torch.full(shape or (2,), value, dtype=dtype).to("xla")


def linear():
    return nn.Linear(2, 2).to("xla")


def stepped(kind, *groups, **options):
    optimizer = kind([{"params": [nn.Parameter(full(1.0, size)) for size in sizes]} for sizes in groups], **options)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def described(value):
    """As plain values that compare equal only if their types do too."""
    if isinstance(value, torch.Tensor):
        return value.device, value.dtype, None if value.is_meta else value.tolist()
    if hasattr(value, "state_dict"):
        return described(value.state_dict())
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    return type(value), [described(item) for item in value] if isinstance(value, list | tuple) else value


Pair = collections.namedtuple("Pair", "first second")


def nested_state():
    return {
        "a.b": full(1.0),
        "a": {"b": full(2.0), 1: "int", "1": "str", (1, 2): "tuple", "empty": {}},
        "counts": collections.Counter({3: 1}),
        "history": [full(3.0), torch.ones(3), 4],
        "pair": Pair(full(5), {"deep": (full(True), [])}),
        "best": full(6.0),
    }


@pytest.mark.parametrize(
    "make_state",
    [
        dict,
        lambda: dict.fromkeys(nested_state()),
        lambda: {"a.b": full(0.0), "a": {1: ""}, "counts": collections.Counter(), "history": [], "pair": (), "best": 9},
        lambda: {**nested_state(), "history": [full(0.0, 7), torch.zeros(3), 0], "pair": Pair(full(0), {})},
    ],
    ids=["empty", "nones", "partly filled", "filled"],
)
def test_keys_and_containers_come_back_as_they_were(tmp_path, make_state):
    spmd.save(nested_state(), tmp_path)
    spmd.load(state := make_state(), tmp_path)
    assert described(state) == described(nested_state())


@pytest.mark.parametrize("save", [spmd.save, save_as_first_release])
@pytest.mark.parametrize("container", [list, tuple])
def test_modules_in_a_list_are_loaded_in_place(tmp_path, save, container):
    saved, fresh = (container([linear(), {"inner": linear()}, torch.randn(2).to("xla")]) for _ in range(2))
    save({"all": saved}, tmp_path)
    kept = [fresh[0], fresh[1]["inner"], fresh[2]]
    spmd.load({"all": fresh}, tmp_path)
    assert described(kept) == described([saved[0], saved[1]["inner"], saved[2]])


def test_split_tensors_in_a_list_are_saved_in_parts(tmp_path):
    mesh = spmd.Mesh((4,), ("x",))
    saved, fresh = (spmd.mark_sharding(x.to("xla"), mesh, ("x",)) for x in (torch.arange(8.0), torch.zeros(8)))
    spmd.save({"all": [saved]}, tmp_path)
    assert len(FileSystemReader(tmp_path / "version-1").read_metadata().state_dict_metadata["all.0"].chunks) == 4
    spmd.load({"all": [fresh]}, tmp_path)
    assert (fresh.tolist(), spmd.layout(fresh).spec) == (list(range(8)), ("x",))


def test_a_schedule_takes_the_saved_milestones_and_a_scaler_its_scale(tmp_path):
    def make(milestones, scale):
        optimizer = stepped(torch.optim.Adam, [2], lr=torch.tensor(scale), foreach=False)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
        return {"optimizer": optimizer, "schedule": schedule, "scaler": torch.amp.GradScaler("xla", scale)}

    spmd.save(saved := make([2, 5], 4.0), tmp_path)
    spmd.load(state := make([], 1.0), tmp_path)
    assert described(state) == described(saved)


def test_an_optimizer_whose_state_has_lists(tmp_path):
    def step(optimizer):
        (x,) = optimizer.param_groups[0]["params"]

        def closure():
            x.grad = 4 * x.detach() ** 3
            return x.detach().pow(4).sum()

        optimizer.step(closure)
        return x.tolist()

    saved, fresh = (torch.optim.LBFGS([nn.Parameter(torch.tensor([1.0, 2]))], max_iter=3) for _ in range(2))
    step(saved)
    spmd.save({"x": saved.param_groups[0]["params"], "optimizer": saved}, tmp_path)
    spmd.load({"x": fresh.param_groups[0]["params"], "optimizer": fresh}, tmp_path)
    assert step(fresh) == step(saved)


def test_dtypes_change_where_nothing_but_precision_is_lost(tmp_path):
    spmd.save({"a": full(1 / 3), "b": full(-7), "c": full(2.0)}, tmp_path)
    state = {"a": full(0, dtype=torch.bfloat16), "b": full(0, dtype=torch.int8), "c": torch.zeros(2, dtype=torch.int32)}
    spmd.load(state, tmp_path)
    assert [tensor[1].item() for tensor in state.values()] == [0.333984375, -7, 2]


def test_tied_weights_stay_tied(tmp_path):
    saved, fresh = (nn.Sequential(layer, layer) for layer in (linear(), linear()))
    spmd.save({"model": saved}, tmp_path)
    spmd.load({"model": fresh}, tmp_path)
    assert described(fresh) == described(saved)


def test_a_load_keeps_no_copy_of_the_old_weights(tmp_path):
    spmd.save({"a": full(1.0, 4096)}, tmp_path)
    state = {"a": full(0.0, 4096)}
    before = torch.xla.memory_allocated()
    spmd.load(state, tmp_path)
    assert torch.xla.memory_allocated() <= before


class Picky:
    def __init__(self, level):
        self.levels = [level]

    def state_dict(self):
        return self.__dict__

    def load_state_dict(self, state):
        self.levels[:] = state["levels"]
        if self.levels[0] > 1:
            raise ArithmeticError("too high")


Adam, SGD = torch.optim.Adam, torch.optim.SGD
MISFITS = {
    "number for tensor": (lambda: (1.5, full(7.0)), TypeError, "it is a Tensor, but a float was saved"),
    "dict for tensor": (lambda: ({"a": 1}, full(7.0)), TypeError, "but a dict was saved"),
    "tensor for module": (lambda: (full(7.0), linear()), TypeError, "it is a Linear, but a Tensor was saved"),
    "None for tensors": (lambda: (None, {"a": full(7.0)}), TypeError, "but a NoneType was saved"),
    "longer list": (lambda: ([linear(), linear()], [linear()]), TypeError, "list of 1, but a list of 2"),
    "dotted key": (lambda: ({"a": {"b": 1}}, {"a.b": 0}), KeyError, r"lacks misfit\.a\.b"),
    "str for int key": (lambda: ({1: 1}, {"1": 0}), KeyError, r"lacks misfit\.1"),
    "shape in a list": (lambda: ([linear()], [nn.Linear(2, 3)]), RuntimeError, "misfit.0.weight: Size mismatch"),
    "fractions": (lambda: (full(0.5), full(1)), ValueError, "torch.int64 cannot hold the torch.float32"),
    "overflow": (lambda: (full(2**40), full(1, dtype=torch.int32)), ValueError, "cannot hold"),
    "sign": (lambda: (full(-1, dtype=torch.int8), full(1, dtype=torch.uint8)), ValueError, "cannot hold"),
    "complex": (lambda: (full(1j), full(1.0)), ValueError, "cannot hold"),
    "meta": (lambda: (linear(), linear().to("meta")), ValueError, "to_empty"),
    "untied": (lambda: (nn.Sequential(linear(), linear()), nn.Sequential(*[linear()] * 2)), ValueError, "one tensor"),
    "groups": (lambda: (stepped(Adam, [2], [2]), stepped(Adam, [2, 2])), ValueError, r"\[2\] param.*\[1, 1\]"),
    "moments": (lambda: (stepped(Adam, [3]), stepped(Adam, [2])), RuntimeError, "Size mismatch.* exp_avg"),
    "other optimizer": (lambda: (stepped(Adam, [2]), stepped(SGD, [2], momentum=0.5)), ValueError, "no dampening"),
    "expanded": (lambda: (full(1.0), full(2.0, 1).expand(2)), RuntimeError, "more than one element"),
    "object refuses": (lambda: (Picky(2), Picky(1)), ArithmeticError, "too high"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_is_refused_and_all_stays_as_it_was(tmp_path, case):
    def around(misfit, lr):
        fitting = {"model": linear(), "optimizer": stepped(Adam, [2], lr=lr), "host": torch.randn(2), "step": lr}
        return {**fitting, "log": {lr: 1} if lr > 1 else {}, "misfit": misfit, "last": linear()}

    make, error, message = MISFITS[case]
    saved, misfit = make()
    spmd.save(around(saved, 2.0), tmp_path)
    before = described(state := around(misfit, 1.0))
    with pytest.raises(error, match=message):
        spmd.load(state, tmp_path)
    assert described(state) == before


def flip(path, pattern):
    content = path.read_bytes()
    at = content.index(pattern)
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


DATA = "__0_0.distcp"
DAMAGE = {
    "tensor": lambda version: flip(version / DATA, torch.full((4,), 3.0).numpy().tobytes()),
    "plain value": lambda version: flip(version / DATA, b"a note"),
    "data cut short": lambda version: cut(version / DATA, 1),
    "data missing": lambda version: (version / DATA).unlink(),
    "metadata empty": lambda version: (version / ".metadata").write_bytes(b""),
    "metadata cut short": lambda version: cut(version / ".metadata", 12),
    "metadata": lambda version: flip(version / ".metadata", b"note"),
}


@pytest.mark.parametrize(
    ("save", "damage"),
    [*((spmd.save, name) for name in DAMAGE), *((save_as_first_release, name) for name in list(DAMAGE)[:-1])],
)
def test_damage_is_found_before_anything_changes(tmp_path, save, damage):
    save({"a": torch.ones(4), "b": torch.full((4,), 3.0), "note": "a note"}, tmp_path)
    DAMAGE[damage](tmp_path / "version-1")
    before = described(state := {"a": full(0.0, 4), "b": full(0.0, 4), "note": ""})
    with pytest.raises(RuntimeError, match=r"checksum|is damaged|No such file|Cannot read \.metadata"):
        spmd.load(state, tmp_path)
    assert described(state) == before


def test_an_old_checkpoint_without_any_checksum_opens(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        save_as_first_release({"a": torch.ones(2)}, tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    spmd.load(state := {"a": full(0.0)}, tmp_path)
    assert state["a"].tolist() == [1, 1]


def test_an_old_checkpoint_says_where_its_keys_are_unclear(tmp_path):
    save_as_first_release({"a.b": 1, "log.best": 2, "log.7": 3, "log.x.y": 4}, tmp_path)
    with pytest.warns(UserWarning, match=r"keys of log\.7, log\.x\.y were"):
        spmd.load(state := {"log": {}}, tmp_path)
    assert state == {"log": {"best": 2, 7: 3, "x.y": 4}}
    with pytest.raises(ValueError, match=r"Two values are named a\.b"):
        spmd.load({"a.b": 0, "a": {"b": 0}}, tmp_path)


def test_a_save_removes_only_checkpoints(tmp_path):
    spmd.save({"step": 1}, tmp_path)
    (notes := tmp_path / "version-1" / "notes.txt").write_text("mine")
    spmd.save({"step": 2}, tmp_path)
    assert list(notes.parent.iterdir()) == [notes]


def test_what_cannot_be_saved_leaves_the_last_checkpoint(tmp_path):
    spmd.save({"step": 1}, tmp_path)
    with pytest.raises(TypeError, match="takes a dict first"):
        spmd.save(linear(), tmp_path)
    with pytest.raises(TypeError, match="A key of step is a object"):
        spmd.save({"step": {object(): 2}}, tmp_path)
    with pytest.raises(RuntimeError, match="local object"):
        spmd.save({"step": lambda: 2}, tmp_path)
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        spmd.save({"step": full(1.0)[(full(1.0) * 5).long()]}, tmp_path)
    spmd.load(state := {}, tmp_path)
    assert state == {"step": 1}


@pytest.mark.slow
def test_a_fault_that_one_process_sees_stops_both(run_ranks, tmp_path):
    done = run_ranks(f"""
        import pathlib, pytest, torch, torch.distributed as dist
        from torch_pjrt import spmd

        dist.init_process_group("xla")
        rank, mesh, folder = dist.get_rank(), spmd.Mesh((2,), ("x",)), pathlib.Path({str(tmp_path)!r})

        class Picky:
            refuses = False
            def state_dict(self):
                return {{}}
            def load_state_dict(self, state):
                if self.refuses:
                    raise ValueError("not here")

        def make(value):
            split = spmd.from_local(torch.full((4,), value + rank), mesh, ("x",))
            return {{"picky": Picky(), "split": [split], f"own{{rank}}": value + rank}}

        def refused(state, error, message):
            with pytest.raises(error, match=message):
                spmd.load(state, folder)
            assert (state["split"][0].sum().item(), state[f"own{{rank}}"]) == (4, rank)

        spmd.save(make(3.0), folder)
        with pytest.raises(RuntimeError, match="same folder"):
            spmd.save(make(5.0), folder / "elsewhere" if rank else folder)
        with pytest.raises(TypeError, match="A key of"):
            spmd.save({{object() if rank else "a": 1}}, folder)
        spmd.load(state := make(0.0), folder)
        assert (state["split"][0].sum().item(), state[f"own{{rank}}"]) == (28, 3 + rank)

        refused(make(0.0) | ({{"absent": 0}} if rank else {{}}), KeyError, "lacks absent")
        state = make(0.0)
        state["picky"].refuses = rank == 1
        refused(state, ValueError, "not here")
        if rank == 1:
            data = folder / "version-1" / "__1_0.distcp"
            data.write_bytes(data.read_bytes().replace(torch.full((4,), 4.0).numpy().tobytes(), bytes(16)))
        refused(make(0.0), RuntimeError, "fails its checksum")
        print("finished")
    """)
    assert all("finished" in each.stdout for each in done)


def test_a_part_of_a_saved_module_loads_with_a_warning(tmp_path):
    whole, part = nn.Sequential(linear(), linear()), nn.Sequential(linear())
    spmd.save({"model": whole}, tmp_path)
    with pytest.warns(UserWarning, match=r"has no 1\.weight"):
        spmd.load({"model": part}, tmp_path)
    assert torch.equal(part[0].weight, whole[0].weight)
