import pytest
import torch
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
