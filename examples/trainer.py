"""Fine-tunes a language model on text with transformers' Trainer.

python examples/trainer.py [--model NAME] [--text FILE] [any flag of TrainingArguments]
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

import warpsmith as ws

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
parser.add_argument("--text", type=Path, help="paragraphs between blank lines; by default Python's own reference")
parser.set_defaults(output_dir="runs/trainer", max_steps=20, logging_steps=1, bf16=torch.cuda.is_available())
parser.set_defaults(per_device_train_batch_size=2, gradient_accumulation_steps=2)
args, options = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
ws.patch(model)  # The one line.

text = options.text.read_text(encoding="utf-8") if options.text else topics["types"]
paragraphs = [paragraph for paragraph in text.split("\n\n") if len(paragraph.split()) > 1]
rows = [
    {"input_ids": ids, "labels": ids} for ids in tokenizer(paragraphs, truncation=True, max_length=256).input_ids
]

trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), train_dataset=rows, processing_class=tokenizer)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()  # A stock checkpoint, which loads without warpsmith.
