import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, PeftModel, get_peft_model
from support import load_example
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import torch_pjrt

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).remainder(13).view(8, 6).tolist()]


def forget_device():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "xla")
    yield
    forget_device()


def tiny_model():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=13, n_positions=8, n_embd=8, n_layer=1, n_head=2))


def with_lora(model):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.3, fan_in_fan_out=True, init_lora_weights=False)
    return get_peft_model(model, config)


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_lora_example_follows_the_cpu(monkeypatch):
    example = load_example("trainer_lora")
    device, losses = example.main()
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    assert (device.type, torch_pjrt.metrics().fallbacks) == ("xla", {})
    assert example.main() == (torch.device("cpu"), pytest.approx(losses, abs=1e-3))
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(("adapt", "bf16"), [(lambda model: model, True), (with_lora, False)], ids=["bf16", "LoRA"])
def test_trainer_resumes_with_the_devices_random_state(tmp_path, adapt, bf16):
    def train(checkpoint=None):
        model, seen = adapt(tiny_model()), set()
        model.lm_head.register_forward_hook(lambda module, inputs, out: seen.add((out.device.type, out.dtype)))
        arguments = TrainingArguments(
            tmp_path, max_steps=4, save_steps=3, per_device_train_batch_size=4, learning_rate=0.01, bf16=bf16
        )
        Trainer(model, arguments, train_dataset=ROWS).train(checkpoint)
        assert seen == {("xla", torch.bfloat16 if bf16 else torch.float32)}
        return model.state_dict(), torch.xla.get_rng_state()

    torch.testing.assert_close(train(), train(str(tmp_path / "checkpoint-3")), rtol=0, atol=1e-6)
    assert torch_pjrt.metrics().fallbacks == {}


def test_trainer_predicts_as_on_the_cpu(tmp_path, monkeypatch):
    def predict():
        return Trainer(tiny_model(), TrainingArguments(tmp_path)).predict(ROWS).predictions

    found = predict()
    assert torch_pjrt.metrics().executions
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    torch.testing.assert_close(found, predict())


def test_the_variable_wins_over_a_gpu_and_use_cpu_over_the_variable(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.training_args.is_torch_mps_available", lambda: True)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "xla:1")
    assert TrainingArguments(tmp_path).device == torch.device("xla:1")
    assert TrainingArguments(tmp_path, use_cpu=True).device == torch.device("cpu")


@pytest.mark.cpu_platform
def test_without_the_variable_nothing_changes(tmp_path, monkeypatch):
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    with pytest.raises(ValueError, match="bf16"):
        TrainingArguments(tmp_path, bf16=True)
    accelerator = Accelerator()
    accelerator.save_state(tmp_path)
    assert (accelerator.device.type, list(tmp_path.glob("xla*"))) == ("cpu", [])


def test_several_processes_need_a_launcher(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="WORLD_SIZE is 2"):
        Accelerator()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_accelerate_resumes_with_the_devices_random_state(tmp_path, precision, dtype):
    accelerator, seen = Accelerator(mixed_precision=precision), set()
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    model[1].register_forward_hook(lambda module, inputs, out: seen.add((out.device.type, out.dtype)))
    loader = torch.utils.data.DataLoader(torch.randn(12, 4) / 100, batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)

    def train():
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return model[1].weight.tolist()

    first = train()
    accelerator.save_state(tmp_path)
    second = train()
    accelerator.load_state(tmp_path)
    assert train() == second != first
    assert seen == {("xla", dtype)}


def test_peft_adapters_save_load_and_merge(tmp_path):
    ids, model = torch.tensor([ROWS[0]["input_ids"]]), with_lora(tiny_model()).eval()
    wanted = model(ids).logits
    model.to("xla").save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny_model().to("xla"), tmp_path, torch_device="xla:0").merge_and_unload()
    torch.testing.assert_close(loaded(ids.to("xla")).logits.cpu(), wanted)


def test_from_pretrained_with_a_device_map_keeps_weights_tied(tmp_path):
    tiny_model().to("xla").save_pretrained(tmp_path)
    model = GPT2LMHeadModel.from_pretrained(tmp_path, device_map="xla").train()
    assert model.lm_head.weight is model.transformer.wte.weight and model.lm_head.weight.is_xla
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), check_device=False)
