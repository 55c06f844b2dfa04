"""Times the steps of Trainer and TRL's trainers with their defaults, on random texts, so no shape repeats."""

import importlib
import itertools
import random
import time
from typing import Any

import torch

from warpsmith.bench.job_list import Job
from warpsmith.bench.report import Record
from warpsmith.bench.timing import spread, synchronize

_STEPS, _UNCOUNTED = 20, 6
_WORDS = 30000


def word_tokenizer(job: Job) -> Any:
    """A token for each number."""
    tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))
    words = ["<end>", *map(str, range(1, min(_WORDS, job.model.config.get("vocab_size", _WORDS))))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, itertools.count())), words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0], pad_token=words[0])


def _texts(job: Job, words: int, steps: int) -> list[dict[str, Any]]:
    draw = random.Random(0)

    def text(share: float) -> str:
        length = 2 + min(500, int(share * job.median * draw.lognormvariate(0, 0.7)))
        return "".join(f" {draw.randrange(1, words)}" for _ in range(length))

    has_pairs = job.trainer in ("DPO", "Reward")
    shares = {"chosen": 200 / 512, "rejected": 200 / 512} if has_pairs else {"completion": 250 / 512}
    shares = {"prompt": 250 / 512} | shares
    texts = [{name: text(share) for name, share in shares.items()} for _ in range(job.rows * steps)]
    if job.trainer == "KTO":
        return [each | {"label": index % 2 == 0} for index, each in enumerate(texts)]
    if not job.trainer:
        return [{"input_ids": list(map(int, "".join(each.values()).split()))} for each in texts]
    return texts


def _scored_group(job: Job, words: int, device: torch.device, generator: torch.Generator) -> dict[str, Any]:
    """What GRPO's generation and rewards would give for one prompt. Their mean is not 0, so neither is the loss."""
    prompt = torch.randint(1, words, (1, 2 * job.median), generator=generator).repeat(job.rows, 1)
    answers = torch.randint(1, words, (job.rows, job.median // 2), generator=generator)
    group = {
        "prompt_ids": prompt,
        "prompt_mask": torch.ones_like(prompt),
        "completion_ids": answers,
        "completion_mask": torch.ones_like(answers),
        "advantages": torch.linspace(-1, 2, job.rows),
        "num_items_in_batch": torch.tensor(answers.numel()),
    }
    return {name: x.to(device) for name, x in group.items()}


def time_trainer(job: Job, model: Any, steps: int = _STEPS) -> Record:
    """For GRPO it is the training pass alone."""
    datasets, transformers = map(importlib.import_module, ("datasets", "transformers"))
    library = importlib.import_module("trl") if job.trainer else transformers
    device, tokenizer, ends = model.device, word_tokenizer(job), []

    def note_time(*_: Any, **__: Any) -> None:
        synchronize(device)
        ends.append(time.perf_counter())

    clock = transformers.TrainerCallback()
    clock.on_step_end = note_time
    options: dict[str, Any] = {"num_generations": job.rows} if job.trainer == "GRPO" else {}
    arguments = getattr(library, f"{job.trainer}Config" if job.trainer else "TrainingArguments")(
        "run",
        per_device_train_batch_size=job.rows,
        gradient_accumulation_steps=1,
        max_steps=steps,
        optim="adamw_torch_fused",
        learning_rate=1e-6,
        use_cpu=device.type == "cpu",
        bf16=device.type != "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    options = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)} if job.trainer == "GRPO" else {}
    if not job.trainer:
        options = {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    texts = datasets.Dataset.from_list(_texts(job, words := len(tokenizer), steps))
    trainer = getattr(library, f"{job.trainer}Trainer")(
        model, args=arguments, train_dataset=texts, processing_class=tokenizer, callbacks=[clock], **options
    )
    if job.trainer == "GRPO":
        generator = torch.Generator().manual_seed(0)
        trainer._prepare_inputs = lambda _: _scored_group(job, words, device, generator)
    loss = trainer.train().training_loss
    return spread([(end - start) * 1e3 for start, end in itertools.pairwise(ends[_UNCOUNTED - 1 :])]) | {
        "loss": loss
    }
