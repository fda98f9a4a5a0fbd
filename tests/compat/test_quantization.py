"""Libraries for smaller weights, against the CPU."""

import io
import sys

import pytest
import torch
from torch import nn

import torch_pjrt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def ao():
    return pytest.importorskip("torchao.quantization")


@pytest.fixture
def bnb(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or it would look for a kernel on the hub
    return pytest.importorskip("bitsandbytes")


def on_both(prepare, use, dtype=torch.float32, **tolerances):
    """`prepare` changes a small model that is on its device, and `use` gets that and a batch."""

    def run(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 64)).to(dtype)
        batch = torch.randn(24, 128).to(device, dtype)
        return use(prepare(model, device), batch)

    torch.testing.assert_close(run("xla"), run("cpu"), check_device=False, **tolerances)
    assert not torch_pjrt.metrics().fallbacks


def by_torchao(ao, config):
    def prepare(model, device):
        ao.quantize_(model.to(device), config)
        return model

    return prepare


def infer(model, x):
    with torch.no_grad():
        return model(x), model(x[:1])


def training(make_optimizer):
    def train(model, x):
        optimizer, losses = make_optimizer([each for each in model.parameters() if each.requires_grad]), []
        for _ in range(3):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[2] < losses[0]
        return losses

    return train


CONFIGS = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "int4": lambda ao: ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "float8": lambda ao: ao.Float8WeightOnlyConfig(),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_torchao_weights(name, ao):
    on_both(by_torchao(ao, CONFIGS[name](ao)), infer, atol=1e-5, rtol=1e-4)


def test_torchao_dynamic_int8_reads_nothing(ao):
    def once(model, x):
        torch_pjrt.sync()
        torch_pjrt.reset_metrics()
        result = model[0](x)
        assert torch_pjrt.metrics().downloads == 0
        return result

    on_both(by_torchao(ao, ao.Int8DynamicActivationInt8WeightConfig()), torch.no_grad()(once), atol=1e-5, rtol=1e-4)


def test_torchao_aware_training(ao):
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    config = QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=32), step="prepare")
    on_both(by_torchao(ao, config), training(lambda weights: torch.optim.SGD(weights, 0.5)), atol=0, rtol=1e-4)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchao_optimizers(name, ao):
    from torchao import optim

    def make(weights):
        # It compiles its step, which on the CPU would need Inductor.
        torch.compiler.set_stance("default" if weights[0].is_xla else "force_eager")
        return getattr(optim, name)(weights, lr=1e-3)

    with torch.compiler.set_stance("default"):
        on_both(lambda model, device: model.to(device), training(make), atol=0, rtol=1e-3)


@pytest.mark.parametrize("name", ["qint8", "qint4", "qfloat8"])
def test_quanto(name):
    quanto = pytest.importorskip("optimum.quanto")

    def prepare(model, device):
        quanto.quantize(model.to(device), weights=getattr(quanto, name))
        quanto.freeze(model)
        return model

    on_both(prepare, infer, atol=1e-5, rtol=1e-4)


def test_qlora_on_nf4(bnb):
    class Adapted(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.base = bnb.nn.Linear4bit(128, 128, bias=False, quant_type="nf4", compute_dtype=torch.float32)
            self.base.weight = bnb.nn.Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4")
            self.adapter = nn.Sequential(nn.Linear(128, 4), nn.Linear(4, 128))

        def forward(self, x):
            return self.base(x + self.adapter(x))

    with torch.compiler.set_stance("force_eager"):
        on_both(
            lambda model, device: Adapted(model[0]).to(device),
            training(lambda w: torch.optim.SGD(w, 0.5)),
            atol=0,
            rtol=1e-4,
        )


def test_eight_bit_adamw_of_bitsandbytes(bnb):
    on_both(lambda model, device: model.to(device), training(bnb.optim.AdamW8bit), atol=0, rtol=1e-3)


def test_a_quantized_checkpoint_loads_onto_the_device_by_its_bare_name(ao):
    model, file, x = (
        by_torchao(ao, ao.Int8WeightOnlyConfig())(nn.Linear(32, 8), "cpu"),
        io.BytesIO(),
        torch.randn(2, 32),
    )
    torch.save(model.state_dict(), file)
    loaded = nn.Linear(32, 8, device="meta")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="xla"), assign=True)
    torch.testing.assert_close(loaded(x.to("xla")).cpu(), model(x))
