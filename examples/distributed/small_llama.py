"""The model and the data that the examples in this folder train on."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, BATCH, LENGTH = 128, 8, 16


def make_model():
    """With the same weights in every process."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def make_batch(step, rank=0, ranks=1):
    """This rank's rows of the step's batch. Each row counts up from a random token."""
    first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return ((first + torch.arange(LENGTH)) % VOCABULARY).chunk(ranks)[rank]
