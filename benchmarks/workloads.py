"""The benchmark's models, with random weights, and the loop body that each one runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


@dataclass
class Workload:
    model: nn.Module
    inputs: tuple[torch.Tensor, ...]
    run: Callable[..., torch.Tensor]  # from the model and the inputs to a loss or a result
    trains: bool = False
    autocast: bool = False

    def step_on(self, device: str, **compile_options: Any) -> Callable[[], torch.Tensor]:
        """The same code for every device. Each step ends in a read, so that it is timed whole."""
        model = self.model.train(self.trains).to(device)
        if compile_options:
            model.forward = torch.compile(model.forward, **compile_options)
        inputs = [tensor.to(device) for tensor in self.inputs]
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4) if self.trains else None

        def step() -> torch.Tensor:
            with torch.set_grad_enabled(self.trains), torch.autocast(device, torch.bfloat16, self.autocast):
                result = self.run(model, *inputs)
            if optimizer is not None:
                result.backward()
                optimizer.step()
                optimizer.zero_grad()
            return result.detach().cpu()

        return step


def next_token_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def class_loss(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    scores = model(x)
    return F.cross_entropy(getattr(scores, "logits", scores), labels)


def images(count: int, side: int) -> torch.Tensor:
    return torch.randn(count, 3, side, side)


def llama() -> nn.Module:
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=8192, num_hidden_layers=4, eos_token_id=None, pad_token_id=0, **sizes)
    return hf.LlamaForCausalLM(config)


def mlp_train(depth: int = 6) -> Workload:
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(depth)]
    model = nn.Sequential(*blocks, nn.Linear(256, 10))
    return Workload(model, (torch.randn(128, 256), torch.randint(10, (128,))), class_loss, trains=True)


def gpt2_train(dropout: float = 0.0) -> Workload:
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 8192, "n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    return Workload(model, (torch.randint(8192, (8, 128)),), next_token_loss, trains=True)


def gpt2_bf16_train() -> Workload:
    return replace(gpt2_train(), autocast=True)


def gpt2_124m_bf16_train() -> Workload:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
    return Workload(model, (torch.randint(50257, (16, 512)),), next_token_loss, trains=True, autocast=True)


def llama_train() -> Workload:
    return Workload(llama(), (torch.randint(1, 8192, (4, 256)),), next_token_loss, trains=True)


def llama_bf16_train() -> Workload:
    return replace(llama_train(), autocast=True)


def llama_long_train() -> Workload:
    return Workload(llama(), (torch.randint(1, 8192, (1, 2048)),), next_token_loss, trains=True)


def llama_generate() -> Workload:
    prompt = torch.randint(1, 8192, (1, 16))
    return Workload(llama(), (prompt,), lambda model, x: model.generate(x, max_new_tokens=32, do_sample=False))


def bert_infer() -> Workload:
    tokens = torch.randint(30000, (2, 128))
    return Workload(hf.BertModel(hf.BertConfig()), (tokens,), lambda model, x: model(x).last_hidden_state)


def resnet18_train() -> Workload:
    config = hf.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=100)
    inputs = (images(16, 64), torch.randint(100, (16,)))
    return Workload(hf.ResNetForImageClassification(config), inputs, class_loss, trains=True)


def resnet50_infer() -> Workload:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=100))
    return Workload(model, (images(4, 224),), lambda model, x: model(x).logits)


def vit_train() -> Workload:
    sizes = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3, "intermediate_size": 768}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=128, num_labels=100, **sizes))
    return Workload(model, (images(16, 128), torch.randint(100, (16,))), class_loss, trains=True)


def t5_train() -> Workload:
    sizes = {"vocab_size": 8192, "d_model": 256, "d_ff": 1024, "num_layers": 3, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))
    inputs = (torch.randint(8192, (8, 96)), torch.randint(8192, (8, 48)))
    return Workload(model, inputs, lambda model, x, y: model(x, labels=y, use_cache=False).loss, trains=True)


def convnext_infer() -> Workload:
    model = hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=100, layer_scale_init_value=0.5))
    return Workload(model, (images(2, 224),), lambda model, x: model(x).logits)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    make.__name__: make
    for make in [
        *(mlp_train, gpt2_train, llama_train, llama_long_train, resnet18_train, vit_train, t5_train),
        *(llama_bf16_train, gpt2_bf16_train),
        *(bert_infer, resnet50_infer, convnext_infer, llama_generate, gpt2_124m_bf16_train),
    ]
}
TOO_LARGE_FOR_A_CPU = ["gpt2_124m_bf16_train"]
