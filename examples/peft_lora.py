"""Trains a LoRA adapter to spell out dates, merges it into the model, and generates.

python examples/peft_lora.py [--model NAME] [any flag of TrainingArguments]
"""

from datetime import date, timedelta

import torch
import transformers
from peft import LoraConfig, get_peft_model

import warpsmith as ws

parser = transformers.HfArgumentParser(transformers.TrainingArguments, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
parser.set_defaults(output_dir="runs/peft_lora", max_steps=20, logging_steps=1, bf16=torch.cuda.is_available())
parser.set_defaults(learning_rate=2e-3)
args, options = parser.parse_args_into_dataclasses()
transformers.set_seed(args.seed)

model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
ws.patch(model)  # The one line. It may as well come before get_peft_model.

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
days = [date(2000, 1, 1) + timedelta(37 * n) for n in range(160)]
lines = [f"{day} is {day:%d %B %Y}.{tokenizer.eos_token}" for day in days]
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(lines).input_ids]

trainer = transformers.Trainer(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), train_dataset=rows)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()  # The adapter alone.

merged = model.merge_and_unload().eval()  # Still patched.
prompt = tokenizer("2012-07-20 is", return_tensors="pt").to(merged.device)
print(tokenizer.decode(merged.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))
