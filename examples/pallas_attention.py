"""Swap a pretrained model's attention for the Pallas kernel, and back, without touching the model."""

import torch
from transformers import AutoModel, AutoTokenizer

import torch_pjrt
from torch_pjrt import overrides

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The kernel changes.", "The answer stays the same, padding and all."]


@torch.no_grad()
def main():
    """For each stage, the model's output and whether its program has the kernel in it."""
    model = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa").to("xla").eval()
    batch = AutoTokenizer.from_pretrained(MODEL)(TEXTS, padding=True, return_tensors="pt").to("xla")

    def run():
        output = model(**batch).last_hidden_state
        has_kernel = "pallas_attention" in torch_pjrt.stablehlo(output)
        return output.cpu(), has_kernel

    stages = {"built in": run()}
    overrides.reenable_op_overrides(enable_dsl_names="pallas")
    stages["Pallas"] = run()
    overrides.deregister_op_overrides(disable_dsl_names="pallas")
    stages["built in again"] = run()
    return stages


if __name__ == "__main__":
    stages = main()
    for stage, (output, has_kernel) in stages.items():
        difference = (output - stages["built in"][0]).abs().max()
        print(f"{stage}: Pallas kernel in use: {has_kernel}, largest difference: {difference:.1e}")
