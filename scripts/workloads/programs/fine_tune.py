"""Fine-tunes a small language model with transformers' Trainer, then generates with it."""

import transformers

import marey

MODEL = "distilbert/distilgpt2"

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
tokens = tokenizer("A profiler should never take the job down.")["input_ids"]
settings = transformers.TrainingArguments(
    "checkpoints", max_steps=4, per_device_train_batch_size=2, save_strategy="no", use_cpu=True
)
trainer = transformers.Trainer(
    model, settings, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8
)
trainer.remove_callback(transformers.ProgressCallback)  # It prints times, which differ by run.
print(f"loss {trainer.train().training_loss:.3f}")
with marey.span("generate"):
    prompt = tokenizer("A profiler", return_tensors="pt")
    print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=8, do_sample=False)[0]))
