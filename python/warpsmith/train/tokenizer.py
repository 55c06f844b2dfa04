"""Loads the tokenizer of a run."""

from pathlib import Path
from typing import Any

from warpsmith.presets import END_OF_TEXT, PRESETS, register_own_models
from warpsmith.train.models import Source, loading

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab*", "*.model", "*.tiktoken")


def _byte_tokenizer() -> Any:
    """A real tokenizer whose ids are UTF-8 bytes, so that a preset's checkpoint works with any pipeline."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    ending = "<|endoftext|>"
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {ending: END_OF_TEXT}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=ending)


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def tokenizer_name(source: Source) -> str:
    """Adapters may come without one."""
    return source.adapter if source.adapter and _has_vocabulary(Path(source.adapter)) else source.base


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    if name == "bytes" or name in PRESETS:
        return _byte_tokenizer()
    register_own_models()
    expected = "a Hub name or a folder with a tokenizer (--tokenizer names another, or 'bytes')"
    with loading("the tokenizer of", name, expected):
        if Path(name).is_dir() and not _has_vocabulary(Path(name)):  # transformers would ask for sentencepiece.
            raise ValueError("tokenizer.json is missing")
        tokenizer = AutoTokenizer.from_pretrained(name)
        # Without its files, a tokenizer of the model's class may load empty.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    if isinstance(tokenizer.chat_template, str):  # An editor's byte order mark would start every chat.
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def set_chat_template(tokenizer: Any, choice: str | None) -> None:
    """`choice` is that of `--chat-template`."""
    if choice:
        with loading("--chat-template", choice, "a Jinja file or 'none'"):
            tokenizer.chat_template = None if choice == "none" else Path(choice).read_text(encoding="utf-8-sig")
