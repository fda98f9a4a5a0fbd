import os
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from support import load_example

import torch_pjrt

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


@pytest.fixture(autouse=True)
def restored_process():
    with mock.patch.dict(os.environ), torch.xla.device(0):  # Lightning sets variables, and the current device
        yield


class Noisy(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)), set()

    def training_step(self, batch):
        out = self.layers(batch)
        self.seen.add((str(out.device), out.dtype))
        return out.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(checkpoint=None, **options):
    torch.manual_seed(0)
    model, trainer = Noisy(), lightning.Trainer(accelerator="xla", **QUIET, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4), ckpt_path=checkpoint)
    return model, trainer


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 2e-2)])
def test_the_example_follows_the_cpu(precision, tolerance):
    example = load_example("lightning_classifier")
    losses = example.main("xla", precision)
    assert losses.is_xla and losses[-1] < losses[0] and torch_pjrt.metrics().fallbacks == {}
    torch.testing.assert_close(losses.cpu(), example.main("cpu", precision), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
@pytest.mark.cpu_platform
def test_mixed_precision_on_a_chosen_device(precision, dtype):
    assert fit(max_steps=1, precision=precision, devices=[1])[0].seen == {("xla:1", dtype)}


def test_resuming_keeps_the_devices_random_state(tmp_path):
    half, trainer = fit(max_epochs=1)
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed, whole = fit(tmp_path / "half.ckpt", max_epochs=2)[0], fit(max_epochs=2)[0]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(Noisy.load_from_checkpoint(tmp_path / "half.ckpt").state_dict(), half.state_dict())


def test_fabric():
    fabric = lightning.Fabric(accelerator="xla", precision="bf16-mixed")
    layer, seen = torch.nn.Linear(2, 1), []
    layer.register_forward_hook(lambda module, inputs, out: seen.append(out.dtype))
    model = fabric.setup(layer)
    fabric.backward(model(fabric.to_device(torch.ones(3, 2))).sum())
    assert (seen, layer.weight.grad.is_xla, layer.weight.grad.tolist()) == ([torch.bfloat16], True, [[3, 3]])


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
@pytest.mark.cpu_platform
def test_the_device_is_used_only_when_named(package):
    devices = [package.Trainer(accelerator=name, **QUIET).strategy.root_device for name in ("xla", "auto")]
    assert [device.type for device in devices] == ["xla", "cpu"]


@pytest.mark.parametrize("options", [{"devices": 2}, {"devices": [0, 1]}, {"num_nodes": 2}])
def test_several_devices_are_refused(options):
    with pytest.raises(ValueError, match="Lightning uses"):
        lightning.Trainer(accelerator="xla", **QUIET, **options)
