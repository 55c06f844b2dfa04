"""Have a trained model answer a prompt, or go on with a text."""

import argparse
from pathlib import Path
from typing import Any

import torch

from warpsmith.presets import PRESETS
from warpsmith.train.checkpoint import STATE, latest
from warpsmith.train.models import Source
from warpsmith.train.tokenizer import load_tokenizer, tokenizer_name
from warpsmith.train.trained import load_trained, open_weights
from warpsmith.usage import UsageError, add_device_argument, at_least, use_device

_COLDEST = 1e-6  # Lower temperatures count as 0, since dividing by them may overflow.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run's folder, a checkpoint, an export, or a Hub name")
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--system", metavar="TEXT", help="a system message ahead of the prompt")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the prompt in the chat template (default: if the run had chats; else if there is a template)",
    )
    parser.add_argument("--max-new-tokens", type=at_least(1), default=256, metavar="N", help="(default: 256)")
    parser.add_argument(
        "--temperature", type=at_least(0, float), help="0 takes the likeliest token (default: the model's)"
    )
    parser.add_argument("--seed", type=at_least(0), default=0, help="(default: 0)")
    add_device_argument(parser)


def _prompt_ids(arguments: argparse.Namespace, tokenizer: Any, is_chat: bool) -> list[int]:
    from jinja2 import TemplateError

    if not is_chat:
        if arguments.system:
            raise UsageError("--system needs the chat template; leave out --no-chat")
        return list(tokenizer(arguments.prompt)["input_ids"]) or [tokenizer.eos_token_id]
    turns = {"system": arguments.system, "user": arguments.prompt}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
    if not tokenizer.chat_template:
        raise UsageError(f"{arguments.model} has no chat template; leave out --chat and --system")
    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    except (TemplateError, TypeError, ValueError) as error:
        raise UsageError(f"the chat template refuses this prompt: {error}") from None


def _options(own: Any, tokenizer: Any, given_temperature: float | None) -> dict[str, Any]:
    """What overrides the model's own generation settings."""
    own_ends = own.eos_token_id
    ends = {tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None}
    options: dict[str, Any] = {"eos_token_id": sorted(ends), "pad_token_id": min(ends)} if ends else {}
    options |= {"num_beams": 1, "num_return_sequences": 1}  # One answer is printed as it is made.
    temperature = own.temperature if given_temperature is None else given_temperature
    if temperature is not None and temperature < _COLDEST:
        options["do_sample"] = False
    elif given_temperature is not None:
        options |= {"do_sample": True, "temperature": temperature}
    return options


def run(arguments: argparse.Namespace) -> None:
    from transformers import TextStreamer
    from transformers.utils import logging

    logging.disable_progress_bar()
    device, name = use_device(arguments.device), arguments.model
    checkpoint = open_weights(Path(name)) if (latest(Path(name)) / STATE).exists() else None
    if checkpoint or Path(name).is_dir():
        name = str((checkpoint.folder if checkpoint else Path(name)).resolve())
    elif name in PRESETS:
        raise UsageError(f"{name} has random weights; give the folder of a run")
    model = load_trained(
        name, checkpoint, device, checkpoint.settings.weight_dtype if checkpoint else "auto"
    ).eval()
    tokenizer = load_tokenizer(tokenizer_name(Source.find(name)))
    is_chat = arguments.chat
    if is_chat is None:
        is_chat = arguments.system or (checkpoint.has_chats if checkpoint else tokenizer.chat_template)
    ids = torch.tensor([_prompt_ids(arguments, tokenizer, bool(is_chat))], device=device)

    room = (getattr(model.config, "max_position_embeddings", None) or 2**31) - ids.shape[1]
    if room < 1:
        raise UsageError(f"the prompt has {ids.shape[1]} tokens, which leaves the model no room to answer")
    torch.manual_seed(arguments.seed)
    try:
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(arguments.max_new_tokens, room),
            streamer=TextStreamer(tokenizer, skip_prompt=bool(is_chat), skip_special_tokens=True),
            tokenizer=tokenizer,  # For the model's stop strings.
            **_options(model.generation_config, tokenizer, arguments.temperature),
        )
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"could not generate with the generation_config.json of {arguments.model}: {error}"
        ) from None
