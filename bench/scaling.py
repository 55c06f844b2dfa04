"""Estimates what a step moves between GPUs, and how long that takes. It prints the table of docs/distributed.md."""

from math import comb

import torch

from warpsmith.presets import PRESETS

NODE = 8
# Assumed bytes a second that a GPU sends: two thirds of NVLink 4's rate, and four fifths of a 400 Gb/s port's.
IN_NODE, BETWEEN_NODES = 300e9, 40e9
# One H100's step, from docs/benchmarks.md.
STEP_SECONDS = {"llama-1b": 0.249, "qwen3-moe-4l": 0.129}


def trip_bytes(hidden: int, slots: int, send_fp8: bool = False) -> float:
    """For one token and one other rank with any of its experts, in a layer's two passes, in 16 bits."""
    return (7 + 1 / 32 if send_fp8 else 8) * hidden + 12 * slots


def mean_trips(ranks: int, experts: int, slots: int) -> float:
    """For a token whose experts are drawn evenly."""
    return (ranks - 1) * (1 - comb(experts - experts // ranks, slots) / comb(experts, slots))


def shard_bytes(in_layers: int, outside: int, shard: int) -> float:
    """For a rank and a step, from counts of 16-bit parameters. Those in layers are gathered for each pass."""
    return (6 * in_layers + 4 * outside) * (shard - 1) / shard


def replicate_bytes(parameters: int, shard: int, replicate: int) -> float:
    return 4 * parameters / shard * (replicate - 1) / replicate


def _row(name: str, expert: int) -> list[str]:
    preset = PRESETS[name]
    model, tokens = preset.build(torch.device("meta"), torch.bfloat16), preset.batch_size * preset.seq_len
    config, sizes = model.config, {key: parameter.numel() for key, parameter in model.named_parameters()}
    total, in_layers = sum(sizes.values()), sum(size for key, size in sizes.items() if ".layers." in key)
    spread = sum(size for key, size in sizes.items() if ".experts." in key and expert > 1)
    near = shard_bytes(in_layers - spread, total - in_layers, NODE)
    if expert > 1:
        slots = config.num_experts_per_tok
        trips = tokens * config.num_hidden_layers * mean_trips(expert, config.num_experts, slots)
        near += trips * trip_bytes(config.hidden_size, slots)
    cells = [f"`{name}`", str(expert), f"{near / 1e9:.1f} GB"]
    for gpus in (8, 64, 1024):
        seconds = near / IN_NODE + replicate_bytes(total, NODE, gpus // NODE) / BETWEEN_NODES
        cells.append(f"+{seconds * 1e3:.0f} ms, {STEP_SECONDS[name] / (STEP_SECONDS[name] + seconds):.0%}")
    return cells


def table() -> str:
    head = ["Model", "`expert`", "Sent in the node", "8 GPUs", "64 GPUs", "1,024 GPUs"]
    rows = [head, ["---"] * len(head), _row("llama-1b", 1), _row("qwen3-moe-4l", 1), _row("qwen3-moe-4l", NODE)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
