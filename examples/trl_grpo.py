"""Teaches a chat model to answer in digits, with TRL's GRPOTrainer.

python examples/trl_grpo.py [--model NAME] [--dataset NAME] [any flag of GRPOConfig]
"""

import torch
from datasets import Dataset, load_dataset
from transformers import AutoModelForCausalLM, HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

import warpsmith as ws

parser = HfArgumentParser(GRPOConfig, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
parser.add_argument("--dataset", help="a Hub name or a folder, in one of TRL's formats; by default some sums")
parser.set_defaults(output_dir="runs/trl_grpo", max_steps=20, logging_steps=1, bf16=torch.cuda.is_available())
parser.set_defaults(per_device_train_batch_size=8, num_generations=4, max_completion_length=16, learning_rate=1e-5)
args, options = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
ws.patch(model)  # The one line.


def share_of_digits(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


sums = [{"prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}]} for a in range(12) for b in range(12)]
dataset = load_dataset(options.dataset, split="train") if options.dataset else Dataset.from_list(sums)

trainer = GRPOTrainer(model, share_of_digits, args, train_dataset=dataset)
ws.keep_groups(trainer)  # So that a prompt is computed once for all its answers.
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
