"""The flags of `warpsmith train`, from the command line and from a YAML file."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from warpsmith.layers.recipe import PRECISIONS
from warpsmith.presets import PRESETS
from warpsmith.train.data.sources import FORMATS, source_name
from warpsmith.train.settings import LONGEST_FITTED, LONGEST_WARMUP, LORA_LR, Settings
from warpsmith.usage import UsageError, add_device_argument, as_words, at_least

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_COUNT: dict[str, Any] = {"type": at_least(1), "metavar": "N"}
_AMOUNT: dict[str, Any] = {"type": at_least(0, float)}


def _add(group: Any, flag: str, description: str, **options: Any) -> None:
    """Defaults are filled in later, so that a resumed run and a config file can tell which flags were given."""
    default = getattr(Settings, flag[2:].replace("-", "_"), None)
    group.add_argument(flag, default=None, help=description.format(default), **options)


def _model_flags(add: Callable[..., None]) -> None:
    add("--model", f"a Hub name, a folder, LoRA adapters, or a preset: {', '.join(PRESETS)} (default: {{}})")
    add("--tokenizer", "a Hub name, a folder, or 'bytes' (default: the model's; bytes for a preset)")
    add("--lora", "train LoRA adapters of this rank, and freeze the rest", type=at_least(1), metavar="RANK")
    add("--lora-alpha", "(default: twice the rank)", type=at_least(1e-6, float), metavar="ALPHA")
    add(
        "--lora-targets",
        "the modules, or experts' weights, that get adapters (default: all linear modules but the head)",
        nargs="+",
        metavar="NAME",
    )
    add(
        "--dtype",
        "mixed keeps what trains in fp32, under bf16 autocast"
        " (default: fp32 on the CPU; on a GPU, bf16 for a preset, else mixed)",
        choices=("fp32", "bf16", "mixed"),
    )
    add("--precision", "of the matmuls' operands; bf16 quantizes nothing (default: {})", choices=PRECISIONS)
    add(
        "--bf16-layers",
        "decoder layers to leave unquantized, from 0 or back from -1 (default: the last 10%% in 8 bits, the last"
        " 15%% in nvfp4, none in mxfp4)",
        nargs="*",
        type=int,
        metavar="INDEX",
    )
    add("--quantize-head", "put the head's matmuls in --precision too", **_SWITCH)
    add("--stock", "leave the model unpatched, for comparison", **_SWITCH)
    add(
        "--checkpointing",
        "recompute all activations in the backward pass (default: those that do not fit)",
        **_SWITCH,
    )
    add("--deterministic", "make PyTorch's own GPU kernels repeat bit for bit, as ours do", **_SWITCH)


def _data_flags(add: Callable[..., None]) -> None:
    sources = {"nargs": "+", "metavar": "SOURCE", "type": source_name}
    add("--data", "files, folders, globs, or datasets of the Hub as OWNER/NAME[:CONFIG[:SPLIT]]", **sources)
    add("--data-format", "(default: by each file's name and first line)", choices=FORMATS)
    add("--text-field", "the key of the text or the chat (default: by the keys)", metavar="KEY")
    add("--prompt-field", "the key of a prompt (default: by the keys)", metavar="KEY")
    add("--completion-field", "the key of its answer", metavar="KEY")
    add("--chat-template", "a Jinja file, or 'none' (default: the tokenizer's)", metavar="FILE")
    add("--eval-data", "held-out data, as for --data", **sources)
    add("--eval-share", "or the share of --data to hold out, such as 0.05", metavar="SHARE", **_AMOUNT)
    add("--eval-every", "steps between evaluations (default: a tenth of the run)", **_COUNT)
    add("--show-sample", "print a document with its labelled parts marked, and stop", nargs="?", const=1, **_COUNT)


def _step_flags(add: Callable[..., None]) -> None:
    add("--steps", "optimizer steps (default: {})", **_COUNT)
    add("--epochs", "or passes over the data", type=at_least(1e-9, float), metavar="N")
    add("--batch-size", "rows in one forward pass of one rank (default: the preset's, or {})", **_COUNT)
    add(
        "--seq-len",
        f"tokens in a row (default: the preset's, or {{}}; raised up to {LONGEST_FITTED} to hold the longest chat)",
        type=at_least(2),
        metavar="N",
    )
    add("--grad-accum", "batches in a step (default: {})", **_COUNT)
    add("--lr", f"peak learning rate (default: the preset's, {LORA_LR} with adapters, or {{}})", **_AMOUNT)
    add("--warmup-steps", f"(default: a tenth of the run, up to {LONGEST_WARMUP})", type=at_least(0), metavar="N")
    add("--weight-decay", "(default: {})", **_AMOUNT)
    add("--max-grad-norm", "0 for no clipping (default: {})", **_AMOUNT)
    add(
        "--balance-loss",
        "the weight of a mixture of experts' balance loss; 0 for none (default: the preset's, or the config's)",
        metavar="WEIGHT",
        **_AMOUNT,
    )
    add("--seed", "for the weights and the order of the data (default: {})", type=at_least(0))


def _folder_flags(add: Callable[..., None]) -> None:
    add("--out", "the run's folder (default: a new one under runs/)", type=Path)
    add("--resume", "a run's folder, or one of its checkpoints", type=Path, metavar="PATH")
    add("--save-every", "steps between checkpoints; 0 for none at all (default: {})", type=at_least(0), metavar="N")
    add("--keep", "how many of the latest checkpoints to keep (default: {})", **_COUNT)
    add("--charts", "write TensorBoard's logs and a plot of the loss (default: on)", **_SWITCH)


def _job_flags(add: Callable[..., None]) -> None:
    add("--replicate", "keep N copies of the model, each on its share of the ranks", **_COUNT)
    add("--expert-parallel", "divide the experts among N ranks, and send them tokens", **_COUNT)
    add("--tensor-parallel", "split each layer's matrices among N ranks", **_COUNT)
    add("--sequence-parallel", "split the norms' tokens among those too", **_SWITCH)
    add("--send-fp8", "send tokens to the experts in FP8", **_SWITCH)
    add("--collectives", "(default: nccl if each rank has a GPU of its own)", choices=("nccl", "gloo"))
    add(
        "--timeout",
        "how long a rank waits for the others (default: PyTorch's, 600 on NCCL and 1800 on Gloo)",
        type=at_least(1, float),
        metavar="SECONDS",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML with any of these flags, which override it"
    )
    add_device_argument(parser)
    groups = {
        "the model": _model_flags,
        "the data": _data_flags,
        "the steps": _step_flags,
        "the run's folder": _folder_flags,
        "under torchrun, where by default FSDP2 shards the model over all ranks": _job_flags,
    }
    for title, add_flags in groups.items():
        add_flags(functools.partial(_add, parser.add_argument_group(title)))


class _ConfigParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"--config {self.prog}: {message}")


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    if "steps" in flags and "epochs" in flags:
        raise UsageError("--steps and --epochs both say how long to train; leave one out")
    return {name: value for name, value in flags.items() if name not in ("command", "run", "config")}


def _read_config(path: Path) -> dict[str, Any]:
    import yaml

    parser = _ConfigParser(str(path), allow_abbrev=False, add_help=False)
    add_arguments(parser)
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        parser.error(" ".join(str(error).split()))
    if not isinstance(config, dict):
        parser.error("expected flags and their values, such as `lr: 1e-4`")
    config = {str(name).lower(): value for name, value in config.items() if value is not None}
    if (arguments := parser.parse_args(as_words(config))).config:
        parser.error("it may not name another")
    return _given(arguments)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    flags, config = _given(arguments), _read_config(arguments.config) if arguments.config else {}
    for rivals in ({"steps", "epochs"}, {"eval_data", "eval_share"}):
        if rivals & flags.keys():
            config = {name: value for name, value in config.items() if name not in rivals}
    return config | flags
