"""Writes the tables of jobs and the wide table in README.md and docs/benchmarks.md from the recorded figures."""

import json
import re
from pathlib import Path

from warpsmith.bench.report import is_ours

ROOT = Path(__file__).parents[2]
JOBS = {
    "chat": "Qwen3-1.7B, 8 padded chats",
    "packed": "Qwen3-1.7B, 24 chats in one row",
    "long": "Qwen3-1.7B, 32,768 tokens, checkpointing",
    "llama-1b": "Llama-1B, 4 x 4096 tokens",
    "qwen3-moe-4l": "4 layers of Qwen3-30B-A3B, 4 x 4096 tokens",
    "gpt-oss": "4 layers of GPT-OSS-20B, 4096 tokens",
    "lora": "Llama-8B, LoRA, 8 padded chats, checkpointing",
    "qlora": "The same on NF4 weights",
    "lora-kept": "Llama-8B, LoRA, 2 x 2048 tokens",
    "moe-lora": "4 layers of Qwen3-MoE, LoRA, 2 x 2048 tokens",
    "small": "Qwen3-0.6B, LoRA, 2 x 512 tokens",
    "trl-sft": "Qwen3-1.7B, `SFTTrainer`",
    "trl-dpo": "Qwen3-1.7B, LoRA, `DPOTrainer`",
    "trl-grpo": "Qwen3-1.7B, `GRPOTrainer`'s training pass",
}
VARIANTS = ["lora-rank-8", "lora-rank-64", "lora-rank-128", "lora-dropout"]
WIDE = {
    "gemma2": "Gemma-2-2B, 8 of 26 layers, 5000 tokens",
    "gemma3": "Gemma-3-1B, 12 of 26, 4 x 1000",
    "qwen2": "Qwen2.5-0.5B, 8 chats",
    "linear-attention": "Qwen3.5-0.8B, 4 of 24, 4 x 512",
    "latent-attention": "DeepSeek-V2-Lite, 3 of 27, 2 x 2048",
    "vision": "Qwen3-VL-2B, 8 layers a tower, 4 x 1024 with images",
    "fp16": "Llama, FP32 weights, autocast, 4 chats",
    "fp32": "Llama, 4 of 16, 2 x 512",
    "short": "Qwen2.5-0.5B, LoRA, 64 tokens",
    "short-olmo2": "OLMo-2-1B, 8 of 16, 64 tokens",
    "128k": "Qwen2.5-0.5B, 2 of 24, 131,072 tokens",
    "own-loss": "Qwen3, a loss on the logits, 4 chats",
    "liger-names": "Phi-3-mini, 4 of 32, 2 x 3000",
    "compile": "Llama, 4 of 16, 4 x 2048",
    "fsdp": "Qwen3, one rank, 4 chats",
    "trainer": "Llama, FP32 weights, `bf16=True`, 4 texts",
    "trl-kto": "Qwen3, LoRA, 4 texts",
    "trl-reward": "Qwen3, 4 pairs",
    "train": "`--model llama-1b`, 4 x 1024",
    "evaluation": "Qwen3, 8 chats with labels",
    "evaluation-short": "Qwen2.5-0.5B, the logits of 64 tokens",
    "generate": "Llama, one prompt",
    "generate-lora": "Qwen3, 16 padded prompts",
    "generate-moe": "`qwen3-moe-4l`, 4 prompts",
    "generate-static": "Llama, 4 of 16, compiled with a static cache",
}


def _race(job, suite="jobs", allows_fp8=False):
    """The records by contender, and the fastest peer's."""
    records = map(json.loads, (ROOT / "bench/h100.jsonl").read_text().splitlines())
    race = {each["contender"]: each for each in records if (each["suite"], each["op"]) == (suite, job)}
    peers = [each for name, each in race.items() if not is_ours(name) and (allows_fp8 or "fp8" not in name)]
    return race, min(peers, key=lambda each: each["median_ms"])


def _ms(record):
    return f"{record['median_ms']:,.{record['median_ms'] < 100:d}f}"


def _name(peer):
    name = peer["contender"].capitalize()
    return name.replace(", stock attention", " (SDPA)").replace(", torchao fp8", " with torchao's FP8")


def _speed_up(ours, peer):
    return f"{peer['median_ms'] / ours['median_ms']:.2f}" if ours else ""


def _headlines():
    yield "Job", "`ws.patch`, ms", "Fastest peer, ms", "Speed-up", 'With `memory="auto"`'
    for job, title in JOBS.items():
        race, peer = _race(job)
        speed_ups = (_speed_up(race.get(name), peer) for name in ("warpsmith", "warpsmith auto"))
        yield title, _ms(race["warpsmith"]), f"{_name(peer)} {_ms(peer)}", *speed_ups


def _cost(record):
    return f"{_ms(record)} ({record['peak_gib'] + record.get('graphs_gib', 0):.1f})" if record else ""


def _details():
    yield "Job", "Options", "Ours, ms (peak GiB)", "Fastest peer", "Speed-up"
    for job in [*JOBS, *VARIANTS]:
        race, above = _race(job)[0], None
        for name in sorted(filter(is_ours, race), key=lambda name: "fp8" in name):
            options, (_, peer) = name.removeprefix("warpsmith").strip(", "), _race(job, allows_fp8="fp8" in name)
            rival, above = "" if peer == above else f"{_name(peer)} {_cost(peer)}", peer
            yield "" if options else f"`{job}`", options, _cost(race[name]), rival, _speed_up(race[name], peer)


def _wide():
    yield "Row", "Ours, ms (peak GiB)", "Stock", "Liger", "Speed-up"
    for row, title in WIDE.items():
        race, fastest = _race(row, "wide")
        costs = map(_cost, (race["warpsmith"], race.get("stock"), race.get("liger", race.get("assembled"))))
        yield f"`{row}`: {title}", *costs, _speed_up(race["warpsmith"], fastest)


def fresh_pages():
    for page, tables in (("README.md", [_headlines]), ("docs/benchmarks.md", [_details, _wide])):
        text = (ROOT / page).read_text()
        for head, *rows in (table() for table in tables):
            lines = (f"| {' | '.join(row)} |\n".replace("  ", " ") for row in (head, ["---"] * len(head), *rows))
            before, after = re.split(rf"^\| {head[0]} \|.*\n(?:\|.*\n)*", text, flags=re.MULTILINE)
            text = before + "".join(lines) + after
        yield ROOT / page, text


if __name__ == "__main__":
    for page, text in fresh_pages():
        page.write_text(text)
