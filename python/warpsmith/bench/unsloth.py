"""Unsloth's form of a job's model and batches."""

import importlib
from typing import Any

from warpsmith.bench.assembled import as_one_row
from warpsmith.bench.job_list import PROJECTIONS, Job
from warpsmith.bench.step import Batch, make_room
from warpsmith.bench.timing import Setting
from warpsmith.bench.trainers import word_tokenizer

_FOLDER, _LONGEST = "model", 32768


def load(job: Job, setting: Setting) -> Any:
    """Through the working folder, since it takes no model that is in memory."""
    models = importlib.import_module("unsloth").FastLanguageModel
    job.base_model(setting.device, setting.dtype).save_pretrained(_FOLDER)
    word_tokenizer(job).save_pretrained(_FOLDER)
    make_room()
    replays = {"use_gradient_checkpointing": job.checkpoints}
    model, _ = models.from_pretrained(
        _FOLDER, _LONGEST, setting.dtype, load_in_4bit=job.is_4bit, full_finetuning=not job.rank, **replays
    )
    if job.rank:
        adapters = {"r": job.rank, "lora_alpha": 32, "lora_dropout": job.dropout, "target_modules": PROJECTIONS}
        model = models.get_peft_model(model, **adapters, **replays)
    model.for_training(**replays)
    if job.tokens is None and not job.trainer:
        importlib.import_module("unsloth.utils.packing").mark_allow_overlength(model)
        importlib.import_module("unsloth.utils.hf_packed_attention").enable_hf_packed_attention()
    return model


def collated(batch: Batch) -> Batch:
    """Chats without their padding, as its own collator gives them."""
    row = as_one_row(batch)
    if "cu_seq_lens_q" not in row:
        return batch
    kept = {name: row[name] for name in ("input_ids", "labels", "position_ids")}
    return kept | {"packed_seq_lengths": row["cu_seq_lens_q"].diff()}
