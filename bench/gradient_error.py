"""Prints how far a pretrained model's gradients are from those in FP32, in each recipe and in torchao's FP8."""

import argparse
import copy
import dataclasses
import functools
import importlib
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import warpsmith as ws
from warpsmith.layers.recipe import PRECISIONS
from warpsmith.selftest.compare import relative_error
from warpsmith.train.data.examples import builtin_documents


def with_torchao(model: Any, float8: Any, recipe: str, head: bool) -> Any:
    """A CPU multiplies the same FP8 operands in FP32."""
    config = dataclasses.replace(
        float8.Float8LinearConfig.from_recipe_name(recipe), emulate=model.device.type == "cpu"
    )
    return float8.convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: head or name != "lm_head"
    )


def contenders() -> dict[str, Callable[[Any], Any]]:
    found: dict[str, Callable[[Any], Any]] = {"Stock bf16": lambda model: model}
    found |= {f'`"{name}"`': functools.partial(ws.patch, precision=name) for name in PRECISIONS}
    found['`"fp8"` with the head'] = functools.partial(ws.patch, precision="fp8", quantize_head=True)
    try:
        float8 = importlib.import_module("torchao.float8")
    except ImportError:
        print("torchao is not installed, so it is left out")
        return found
    names = "tensorwise", "rowwise"
    return found | {
        f"torchao, {name}{', with the head' * head}": functools.partial(
            with_torchao, float8=float8, recipe=name, head=head
        )
        for name in names
        for head in (False, True)
    }


def gradient(model: Any, ids: Tensor) -> Tensor:
    model.zero_grad()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=512, help="of Python's language reference, in each batch")
    parser.add_argument("--batches", type=int, default=32)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).train().to(device)
    ids = AutoTokenizer.from_pretrained(arguments.model)("\n".join(builtin_documents()), verbose=False).input_ids
    rows = torch.tensor(ids, device=device).unfold(0, arguments.tokens, len(ids) // arguments.batches)
    batches = rows[: arguments.batches, None]
    exact, converted = (
        copy.deepcopy(model).float(),
        {name: convert(copy.deepcopy(model)) for name, convert in contenders().items()},
    )
    errors = defaultdict(list)
    for batch in batches:
        wanted = gradient(exact, batch)
        for name, each in converted.items():
            errors[name].append(relative_error(gradient(each, batch), wanted))
    print("| Recipe | Mean error by norm | Median | Range |\n|" + " --- |" * 4)
    for name, each in errors.items():
        mean, median = statistics.mean(each), statistics.median(each)
        print(f"| {name} | {mean:.1%} | {median:.1%} | {min(each):.1%} to {max(each):.1%} |")


if __name__ == "__main__":
    main()
