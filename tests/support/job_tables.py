"""Writes the tables of jobs in README.md and docs/benchmarks.md from the recorded figures."""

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


def _race(job):
    """Our records by contender, and the fastest peer's."""
    records = map(json.loads, (ROOT / "bench/h100.jsonl").read_text().splitlines())
    race = {each["contender"]: each for each in records if (each["suite"], each["op"]) == ("jobs", job)}
    peers = [each for name, each in race.items() if not is_ours(name)]
    return race, min(peers, key=lambda each: each["median_ms"])


def _ms(record):
    return f"{record['median_ms']:,.{record['median_ms'] < 100:d}f}"


def _name(peer):
    return peer["contender"].replace(", stock attention", " (SDPA)").capitalize().replace("sdpa", "SDPA")


def _speed_up(ours, peer):
    return f"{peer['median_ms'] / ours['median_ms']:.2f}" if ours else ""


def _headlines():
    yield "Job", "`ws.patch`, ms", "Fastest peer, ms", "Speed-up", 'With `memory="auto"`'
    for job, title in JOBS.items():
        race, peer = _race(job)
        speed_ups = (_speed_up(race.get(name), peer) for name in ("warpsmith", "warpsmith auto"))
        yield title, _ms(race["warpsmith"]), f"{_name(peer)} {_ms(peer)}", *speed_ups


def _details():
    def cost(record):
        return f"{_ms(record)} ({record['peak_gib']:.1f})"

    yield "Job", "Options", "Ours, ms (peak GiB)", "Fastest peer", "Speed-up"
    for job in [*JOBS, *VARIANTS]:
        race, peer = _race(job)
        for name in filter(is_ours, race):
            options = name.removeprefix("warpsmith").strip()
            title, rival = ("", "") if options else (f"`{job}`", f"{_name(peer)} {cost(peer)}")
            yield title, options, cost(race[name]), rival, _speed_up(race[name], peer)


def fresh_pages():
    for page, table in (("README.md", _headlines), ("docs/benchmarks.md", _details)):
        head, *rows = table()
        text = "".join(f"| {' | '.join(row)} |\n".replace("  ", " ") for row in (head, ["---"] * len(head), *rows))
        before, after = re.split(r"^\| Job \|.*\n(?:\|.*\n)*", (ROOT / page).read_text(), flags=re.MULTILINE)
        yield ROOT / page, before + text + after


if __name__ == "__main__":
    for page, text in fresh_pages():
        page.write_text(text)
