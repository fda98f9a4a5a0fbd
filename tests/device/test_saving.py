import copy
import io
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
from support import run_python
from torch import nn

import torch_pjrt

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64, torch.uint8]


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model.to("xla")


COPIERS = {"load": reloaded, "deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_strides_survive(copier, dtype):
    expected = (torch.rand(4, 5) * 9).to(dtype)
    view = expected.to("xla").clone()[1:, ::2].t()
    result = COPIERS[copier](view)
    assert (result.device, result.stride(), result.storage_offset()) == (view.device, view.stride(), 5)
    assert torch.equal(result.clone().cpu(), expected[1:, ::2].t())


@pytest.mark.parametrize("copier", ["load", "deepcopy"])
def test_sharing_survives_and_the_copy_is_apart(copier):
    base = torch.zeros(3, 3, device="xla")
    whole, column = COPIERS[copier]([base, base[:, 1]])
    column += 1
    assert (whole.sum().item(), base.sum().item()) == (3, 0)


@pytest.mark.parametrize(
    ("source", "location", "expected"),
    [
        ("xla:1", None, "xla:1"),
        ("xla:1", "cpu", "cpu"),
        ("xla:1", {"xla:1": "xla:2"}, "xla:2"),
        ("xla:1", lambda storage, _: storage, "cpu"),
        ("cpu", "xla", "xla:0"),
        ("cpu", torch.device("xla", 3), "xla:3"),
        ("cpu", {"cpu": "xla:1"}, "xla:1"),
        ("cpu", lambda storage, _: storage.to(device=torch.device("xla:1")), "xla:1"),
    ],
)
@pytest.mark.cpu_platform
def test_map_location(source, location, expected):
    result = reloaded(torch.arange(6.0).to(source), map_location=location, weights_only=True)
    assert (str(result.device), (result + 1).tolist()) == (expected, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize(("saving", "loading"), [({}, {"mmap": True}), ({"_use_new_zipfile_serialization": False}, {})])
def test_mmap_and_the_legacy_format(tmp_path, saving, loading):
    model = tied_model()
    torch.save(model.state_dict(), tmp_path / "model.pt", **saving)
    state = torch.load(tmp_path / "model.pt", **loading)
    torch.testing.assert_close(state, model.state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def test_a_file_opens_without_this_package(tmp_path):
    model = tied_model()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    done = run_python(f"""
        import sys
        sys.modules["torch_pjrt"] = None
        import torch
        print(torch.load({str(tmp_path / "model.pt")!r}, map_location="cpu")["1.bias"].tolist())
    """)
    assert done.stdout.strip() == str(model[1].bias.tolist())


def test_loading_onto_a_missing_device_raises():
    with pytest.raises(RuntimeError, match="xla:9"):
        reloaded(torch.ones(2), map_location="xla:9")


def test_safetensors(tmp_path):
    model, twin = tied_model(), tied_model()
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(twin, tmp_path / "model.safetensors")
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors", device="xla:0")
    torch.testing.assert_close(loaded["1.bias"], model[1].bias)


def test_saving_and_loading_compile_nothing():
    state = reloaded(tied_model().state_dict())
    assert state["1.bias"].cpu().shape == (5,)
    assert torch_pjrt.metrics().compiles == 0


def test_a_distributed_checkpoint_is_saved_where_cuda_is_available(monkeypatch, tmp_path):
    from torch.distributed import checkpoint

    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(checkpoint.filesystem, "_get_device_module", lambda _: mock.MagicMock())
    checkpoint.save({"x": torch.arange(5.0).to("xla") * 2}, checkpoint_id=tmp_path, no_dist=True)
    monkeypatch.undo()
    checkpoint.load(state := {"x": torch.zeros(5)}, checkpoint_id=tmp_path, no_dist=True)
    assert state["x"].tolist() == [0, 2, 4, 6, 8]
