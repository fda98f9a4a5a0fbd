"""Fine-tune a pretrained classifier with LoRA and Hugging Face's Trainer.

ACCELERATE_TORCH_DEVICE=xla python examples/trainer_lora.py
"""

import tempfile

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import torch_pjrt  # noqa: F401 (the one added line)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["dull", "moving", "clumsy", "brilliant", "bleak", "funny", "shallow", "beautiful"]


def main():
    set_seed(0)
    encoded = AutoTokenizer.from_pretrained(MODEL)([f"What a {word} book." for word in WORDS], padding=True)
    rows = [{"labels": row % 2} | {name: encoded[name][row] for name in encoded} for row in range(len(WORDS))]
    # Without dropout, whose random numbers differ from device to device, the losses are the CPU's.
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=8, per_device_train_batch_size=4, learning_rate=5e-3, logging_steps=1, report_to="none"
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    return model.device, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    print("trained on", main()[0])
