"""Races the stock model and Liger through every interface, on shapes that no kernel was tuned to."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import warpsmith
from warpsmith.bench import assembled, step, trainers, uses
from warpsmith.bench.job_list import Job, qwen3
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Setting, extra_bytes, graphs_memory, with_peak
from warpsmith.presets import PRESETS, Preset
from warpsmith.usage import UsageError

_TOLERANCES = {"loss": 0.01, "gradient_norm": 0.05}
_TRAINER_STEPS = 12
_SMALL = {
    "num_hidden_layers": 4, "hidden_size": 64, "out_hidden_size": 64, "intermediate_size": 96, "vocab_size": 300,
    "num_attention_heads": 4, "num_heads": 2, "head_dim": 16, "depth": 2, "moe_intermediate_size": 32,
    "num_experts": 8, "n_routed_experts": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1,
}  # fmt: skip


def _model(family: str, layers: int, widths: tuple[int, int, int], heads: tuple[int, int], **more: Any) -> Preset:
    sizes = dict(zip(("hidden_size", "intermediate_size", "vocab_size"), widths, strict=True))
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return replace(PRESETS["llama-1b"], model_type=family, config=sizes | counts | more)


def _cut(model: Preset, layers: int) -> Preset:
    return replace(model, config=model.config | {"num_hidden_layers": layers})


_LLAMA, _QWEN3 = _cut(PRESETS["llama-1b"], 8), _cut(qwen3(2048), 8)
_QWEN2 = _model("qwen2", 24, (896, 4864, 151936), (14, 2), tie_word_embeddings=True)
_GEMMA2 = _model("gemma2", 8, (2304, 9216, 256000), (8, 4), head_dim=256)
_GEMMA3 = _model("gemma3_text", 12, (1152, 6912, 262144), (4, 1), head_dim=256, sliding_window=512)
_PHI3 = _model("phi3", 4, (3072, 8192, 32064), (32, 32), sliding_window=2047, pad_token_id=0)
_OLMO2 = _model("olmo2", 8, (2048, 8192, 100352), (16, 16))
_DELTA = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True}
_QWEN3_5 = _model("qwen3_5_text", 4, (1024, 3584, 248320), (8, 2), **_DELTA)
_SPARSE = {"n_routed_experts": 64, "moe_intermediate_size": 1408, "num_experts_per_tok": 6}
_DEEPSEEK = _model(
    "deepseek_v2", 3, (2048, 10944, 102400), (16, 16), q_lora_rank=None, first_k_dense_replace=1, **_SPARSE
)
_TOWER = {"depth": 8, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
_TOWERS = {"text_config": _QWEN3.config, "vision_config": _TOWER | {"deepstack_visual_indexes": [1]}}
_QWEN3_VL = replace(
    _QWEN3,
    model_type="qwen3_vl",
    task="ImageTextToText",
    config=_TOWERS | {"image_token_id": 1, "tie_word_embeddings": True},
)
_REWARD = replace(_QWEN3, task="SequenceClassification", config=_QWEN3.config | {"num_labels": 1})


def _by_ligers_names(model: Any) -> Any:
    importlib.import_module("warpsmith.liger.transformers")._apply_liger_kernel_to_instance(model=model)
    return model


def _in_trainer(job: Job, model: Any, _forward: step.Forward, _setting: Setting) -> Record:
    return trainers.time_trainer(job, model, _TRAINER_STEPS)


@dataclass(frozen=True)
class Row:
    job: Job
    #: None is `warpsmith train`, which builds its own model.
    use: uses.Use | None = uses.loop
    patch: step.Variant = warpsmith.patch
    #: The weights' dtype, if it is not the setting's.
    dtype: torch.dtype | None = None
    rivals: Sequence[str] = ("stock", "liger")


ROWS = {
    "gemma2": Row(Job(_GEMMA2, 1, 5000)),
    "gemma3": Row(Job(_GEMMA3, 4, 1000)),
    "qwen2": Row(Job(_QWEN2, 8)),
    "linear-attention": Row(Job(_QWEN3_5, 4, 512)),
    "latent-attention": Row(Job(_DEEPSEEK, 2, 2048), rivals=["stock"]),
    "vision": Row(Job(_QWEN3_VL, 4, 1024)),
    "fp16": Row(Job(_LLAMA, 4), functools.partial(uses.loop, autocast=torch.float16), dtype=torch.float32),
    "fp32": Row(Job(_cut(_LLAMA, 4), 2, 512), dtype=torch.float32),
    "short": Row(Job(_QWEN2, 1, 64, rank=16)),
    "short-olmo2": Row(Job(_OLMO2, 1, 64)),
    # The stock model's logits alone would take 74 GiB in FP32.
    "128k": Row(Job(_cut(_QWEN2, 2), 1, 131072), rivals=["liger"]),
    "own-loss": Row(Job(_QWEN3, 4), functools.partial(uses.loop, loss_of=uses.loss_of_logits)),
    "liger-names": Row(Job(_PHI3, 2, 3000), patch=_by_ligers_names),
    "compile": Row(Job(_cut(_LLAMA, 4), 4, 2048), uses.compiled_loop, rivals=["stock", "assembled"]),
    "fsdp": Row(Job(_QWEN3, 4), uses.sharded_loop),
    "trainer": Row(Job(_LLAMA, 4, trainer=""), _in_trainer, dtype=torch.float32),
    "trl-kto": Row(Job(_QWEN3, 4, checkpoints=True, rank=16, trainer="KTO"), _in_trainer),
    "trl-reward": Row(Job(_REWARD, 4, checkpoints=True, trainer="Reward"), _in_trainer, rivals=["stock"]),
    "train": Row(Job(PRESETS["llama-1b"], 4, 1024), None, rivals=["stock"]),
    "evaluation": Row(Job(_QWEN3, 8), uses.evaluation),
    "evaluation-short": Row(Job(_QWEN2, 1, 64), functools.partial(uses.evaluation, loss_of=uses.loss_of_logits)),
    "generate": Row(Job(_LLAMA, 1, 128), uses.generation),
    "generate-lora": Row(Job(_QWEN3, 16, rank=16, median=128), uses.generation),
    "generate-moe": Row(Job(PRESETS["qwen3-moe-4l"], 4, 128), uses.generation, rivals=["stock"]),
    "generate-static": Row(
        Job(_cut(_LLAMA, 4), 1, 128),
        functools.partial(uses.generation, cache_implementation="static"),
        rivals=["stock"],
    ),
}
_RIVALS: dict[str, step.Variant] = {
    "stock": lambda model: model,
    "liger": step.with_liger,
    "assembled": functools.partial(assembled.assemble, attend=None, compiles=True),
}


def _small_config(config: dict[str, Any]) -> dict[str, Any]:
    small = {name: _small_config(x) if isinstance(x, dict) else _SMALL.get(name, x) for name, x in config.items()}
    if "num_key_value_heads" in config:
        are_grouped = config["num_key_value_heads"] < config["num_attention_heads"]
        small["num_key_value_heads"] = 1 if are_grouped else small["num_attention_heads"]
    return small


def _small(job: Job) -> Job:
    model = replace(job.model, config=_small_config(job.model.config))
    return replace(job, model=model, rows=min(job.rows, 2), tokens=job.tokens and 20, median=12)


def _use(row: Row, job: Job, contender: str, is_small: bool, setting: Setting) -> Record:
    if row.use is None:
        sizes = ["--batch-size", str(job.rows), "--seq-len", str(job.tokens)]
        flags = ["--model", "tiny" if is_small else "llama-1b", *sizes, *["--stock"] * (contender == "stock")]
        return uses.command(flags, setting)
    model = job.build(setting.device, row.dtype or setting.dtype)
    if setting.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()  # Building takes more than some uses do.
    return row.use(job, model, _RIVALS.get(contender, row.patch)(model), setting) | graphs_memory(setting.device)


def measure(name: str, contender: str, is_small: bool, setting: Setting) -> Record:
    """On a model of its own, so that the peak has all that it holds."""
    row = ROWS[name]
    job = _small(row.job) if is_small else row.job
    step.make_room()
    record = with_peak(setting.device, functools.partial(_use, row, job, contender, is_small, setting), extra_bytes)
    return record | {"op": name, "shape": [job.rows, *filter(None, [job.tokens])], "contender": contender}


def _race(name: str, time: Callable[[str], Record], peers: Sequence[str]) -> list[Record]:
    rivals = [rival for rival in ROWS[name].rivals if rival == "stock" or "liger" in peers]
    ours, *others = records = [time(contender) for contender in ("warpsmith", *rivals)]
    for record in records if others else ():
        record["correct"] = all(
            math.isclose(record[fact], others[0][fact], rel_tol=tolerance)
            for fact, tolerance in _TOLERANCES.items()
            if fact in record
        )
    if ours.get("correct") is False:
        facts = ", ".join(
            f"{fact} {ours[fact]:.4g} for {others[0][fact]:.4g}" for fact in _TOLERANCES if fact in ours
        )
        raise UsageError(f"the patched model has {facts}")
    return records


def time_rows(names: Sequence[str] | None, is_small: bool, setting: Setting) -> Iterator[list[Record]]:
    """A row that fails is reported after the others have run."""
    failures = []
    for name in names or ROWS:
        try:
            yield _race(name, functools.partial(measure, name, is_small=is_small, setting=setting), setting.peers)
        except Exception as error:  # A trainer or a peer may be missing, or raise anything.
            failures.append(f"{name}: {type(error).__name__}: {error}")
    if failures:
        raise UsageError("\n".join(["these rows failed:", *failures]))
