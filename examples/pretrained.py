"""Run two pretrained models from Hugging Face on the xla device, and check them against the CPU."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import torch_pjrt


@torch.no_grad()
def classify(device: str) -> list[str]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name).to(device)
    reviews = ["A warm, funny film.", "Two hours that I will never get back."]
    inputs = AutoTokenizer.from_pretrained(name)(reviews, padding=True, return_tensors="pt").to(device)
    labels = model(**inputs).logits.argmax(-1).tolist()
    return [f"{model.config.id2label[label]}: {review}" for review, label in zip(reviews, labels)]


def complete(device: str) -> list[str]:
    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).to(device), AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The best thing about a compiler is", return_tensors="pt").to(device)
    return tokenizer.batch_decode(model.generate(**prompt, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id))


for task in (classify, complete):
    answers = task("xla")
    print(*answers, sep="\n")
    assert answers == task("cpu")
print(torch_pjrt.metrics())
