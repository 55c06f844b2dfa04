"""Teaches a chat model a way of answering, with TRL's SFTTrainer.

python examples/trl_sft.py [--model NAME] [--dataset NAME] [any flag of SFTConfig]
"""

import torch
from datasets import Dataset, load_dataset
from transformers import AutoModelForCausalLM, HfArgumentParser
from trl import SFTConfig, SFTTrainer

import warpsmith as ws

parser = HfArgumentParser(SFTConfig, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
parser.add_argument("--dataset", help="a Hub name or a folder, in one of TRL's formats; by default some sums")
parser.set_defaults(output_dir="runs/trl_sft", max_steps=20, logging_steps=1, bf16=torch.cuda.is_available())
parser.set_defaults(per_device_train_batch_size=4, learning_rate=5e-5)
args, options = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
ws.patch(model)  # The one line.

sums = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
        "completion": [{"role": "assistant", "content": f"{a} + {b} = {a + b}, at your service."}],
    }
    for a in range(12)
    for b in range(12)
]
dataset = load_dataset(options.dataset, split="train") if options.dataset else Dataset.from_list(sums)

trainer = SFTTrainer(model, args, train_dataset=dataset)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
