"""What each of two ranks checks in test_training.py: Trainer and Accelerate, against one process on the CPU."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from small_llama import make_batch, make_model, make_optimizer
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import torch_pjrt

FOLDER, TOKENS = os.environ["FOLDER"], make_batch(0)


def train(model, optimizer, tokens, steps, backward=torch.Tensor.backward):
    for _ in range(steps):
        backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()


def check(model, steps):
    host = make_model()
    train(host, make_optimizer(host), TOKENS, steps)
    found = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in model.state_dict().items()}
    torch.testing.assert_close(found, host.state_dict(), check_device=False, rtol=0, atol=3e-4)  # a step is 3e-3


def accelerate(plugin):
    accelerator, model = Accelerator(fsdp_plugin=plugin), make_model()
    loader = torch.utils.data.DataLoader(TOKENS, batch_size=len(TOKENS) // 2)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), loader)
    (tokens,) = loader
    assert torch.equal(accelerator.gather(tokens).cpu(), TOKENS)
    train(model, optimizer, tokens, 2, accelerator.backward)
    weight = next(model.parameters())
    assert (weight.device.type, isinstance(weight, DTensor)) == ("xla", plugin is not None)
    check(accelerator.unwrap_model(model), 2)
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer(checkpoint=None):
    arguments = TrainingArguments(
        f"{FOLDER}/trainer",
        fsdp=True,
        fsdp_config={"version": 2},
        max_steps=3,
        save_steps=2,
        per_device_train_batch_size=len(TOKENS) // 2,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        max_grad_norm=1e3,
    )
    trainer = Trainer(make_model(), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS])
    trainer.train(checkpoint)
    assert trainer.model.lm_head.weight.to_local().shape == (64, 64)
    check(trainer.model, 3)
    return trainer


accelerate(None)
accelerate(FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap"))
torch.manual_seed(0)
trainer()
trainer(f"{FOLDER}/trainer/checkpoint-2").save_model(f"{FOLDER}/saved")
dist.barrier()
check(AutoModelForCausalLM.from_pretrained(f"{FOLDER}/saved"), 3)
assert {"xla_rng_state.pth", "xla_rng_state_1.pth"} <= set(os.listdir(f"{FOLDER}/trainer/checkpoint-2"))
assert not torch_pjrt.metrics().fallbacks, torch_pjrt.metrics().fallbacks
print("checked")
