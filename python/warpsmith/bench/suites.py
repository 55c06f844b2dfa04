"""The benchmark's suites: which races each runs, and against whom."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from warpsmith.bench import attention, engram, experts, grouped, jobs, mhc, quant, scaled, wide
from warpsmith.bench.card import time_card
from warpsmith.bench.host import time_host
from warpsmith.bench.job_list import JOBS, SMALL_JOBS
from warpsmith.bench.layer import time_layer
from warpsmith.bench.ops import time_op
from warpsmith.bench.report import Record
from warpsmith.bench.routing import time_routing
from warpsmith.bench.step import time_step
from warpsmith.bench.timing import Setting
from warpsmith.bench.tokens import time_tokens
from warpsmith.bench.trial import ROUNDING
from warpsmith.bench.workloads import WORKLOADS

SWEEP_OPS = (
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "softmax",
    "cross_entropy",
    "kl_div",
    "jsd",
    "swiglu",
    "geglu",
)
# Each power of two, the odd widths that fit worst beside some of them, and the sizes of real models.
_SWEEP_WIDTHS = sorted(
    [2**power for power in range(7, 19)]
    + [129, 255, 513, 1023, 2049, 4095, 8193, 16383, 32769, 65535, 131073, 262143]
    + [576, 768, 3072, 5120, 14336, 50257, 151936]
)
_SWEEP_ELEMENTS, _SMALL_SWEEP_ELEMENTS = 2**28, 2**15
_OP_PEERS = ("eager", "compile", "liger", "quack")
_TILE_PEERS = ("eager", "compile", "tilekernels")
_MODELS, _SMALL_MODELS = ("llama-1b", "qwen3-moe-4l"), ("tiny", "tiny-moe")


@dataclass(frozen=True)
class Selection:
    """The work that the command's flags choose."""

    small: bool
    ops: Sequence[str]
    models: Sequence[str] | None
    casts: Sequence[str]
    precisions: Sequence[str]
    jobs: Sequence[str] | None = None
    rows: Sequence[str] | None = None


Races = Iterator[list[Record]]


@dataclass(frozen=True)
class Suite:
    text: str
    races: Callable[[Selection, Setting], Iterable[list[Record]]]
    #: Those that do its work.
    peers: tuple[str, ...] = ("eager", "compile", "liger")
    peers_by_default: bool = True
    repeats: int = 30
    #: Whether it ends with geometric means over its shapes.
    has_means: bool = False

    def chosen_peers(self, asked_for: Sequence[str] | None) -> list[str]:
        if asked_for is None:
            asked_for = self.peers if self.peers_by_default else ()
        return [peer for peer in self.peers if peer in asked_for]


def _ops(selection: Selection, setting: Setting) -> Races:
    for workload in map(WORKLOADS.__getitem__, selection.ops):
        yield from time_op(workload, workload.small_shape if selection.small else workload.shape, setting)


def _sweep(selection: Selection, setting: Setting) -> Races:
    elements = _SMALL_SWEEP_ELEMENTS if selection.small else _SWEEP_ELEMENTS
    for op in (op for op in SWEEP_OPS if op in selection.ops):
        for width in (width for width in _SWEEP_WIDTHS if 4 * width <= elements):
            yield from time_op(WORKLOADS[op], (elements // width, width), setting)


def _steps(selection: Selection, setting: Setting) -> Races:
    for preset in dict.fromkeys(selection.models or (_SMALL_MODELS if selection.small else _MODELS)):
        yield time_step(preset, selection.precisions, setting)


def _casts(selection: Selection, setting: Setting) -> Races:
    for name in dict.fromkeys(selection.casts):
        yield from quant.time_cast(name, quant.SMALL_SHAPE if selection.small else quant.SHAPE, setting)


def _layers(selection: Selection, setting: Setting) -> Races:
    for layer in experts.SMALL_LAYERS if selection.small else experts.LAYERS:
        yield from time_layer(layer, selection.precisions, setting)


def _scaled(selection: Selection, setting: Setting) -> Races:
    precisions = selection.precisions or list(ROUNDING)
    for shape in scaled.SMALL_SHAPES if selection.small else grouped.SHAPES:
        # The other formats are decoded first, which only many rows to an expert repay.
        chosen = [name for name in precisions if name == "fp8" or selection.small or shape in grouped.TALL_SHAPES]
        if chosen:
            yield from scaled.time_scaled(shape, chosen, setting)


def _fp4(selection: Selection, setting: Setting) -> Races:
    precisions = [name for name in selection.precisions if name in scaled.FP4_PRECISIONS] or scaled.FP4_PRECISIONS
    for shape in scaled.SMALL_SHAPES if selection.small else grouped.SHAPES:
        yield from scaled.time_fp4_weights(shape, precisions, setting)


def _jobs(selection: Selection, setting: Setting) -> Races:
    for name in selection.jobs or (SMALL_JOBS if selection.small else JOBS):
        yield jobs.time_job(name, selection.precisions, setting)


def _on_each(
    time: Callable[[Any, Setting], Races], shapes: Sequence[Any], small_shapes: Sequence[Any]
) -> Callable[[Selection, Setting], Races]:
    def races(selection: Selection, setting: Setting) -> Races:
        for shape in small_shapes if selection.small else shapes:
            yield from time(shape, setting)

    return races


SUITES = {
    "ops": Suite("each op, forward plus backward", _ops, _OP_PEERS),
    "sweep": Suite("the row ops across widths", _sweep, _OP_PEERS, peers_by_default=False),
    "tokens": Suite(
        "linear_cross_entropy and an MoE layer on up to ten times the tokens",
        lambda selection, setting: time_tokens(selection.small, setting),
        _OP_PEERS,
        peers_by_default=False,
    ),
    "card": Suite(
        "a short look at the products in each precision, and at attention",
        lambda selection, setting: time_card(selection.small, setting),
        ("eager",),
        repeats=10,
    ),
    "host": Suite("the host's time for a small call", lambda _, setting: time_host(setting)),
    "attention": Suite(
        "causal attention on full rows and packed chats, forward plus backward",
        _on_each(attention.time_attention, attention.SHAPES, attention.SMALL_SHAPES),
        ("eager", "fa4"),
        has_means=True,
    ),
    "grouped": Suite(
        "grouped GEMMs, forward and both gradients",
        _on_each(grouped.time_grouped, grouped.SHAPES, grouped.SMALL_SHAPES),
        ("eager", "deepgemm"),
        has_means=True,
    ),
    "few": Suite(
        "grouped GEMMs with few rows to an expert",
        _on_each(grouped.time_few_rows, grouped.SHAPES, grouped.SMALL_SHAPES),
        ("eager",),
    ),
    "scaled": Suite(
        "grouped GEMMs on quantized operands, forward and both gradients",
        _scaled,
        ("deepgemm",),
        repeats=20,
        has_means=True,
    ),
    "fp4": Suite("FP4 weights with few rows to an expert", _fp4, (), repeats=20),
    "routing": Suite(
        "gate, mapping, expand and reduce",
        _on_each(time_routing, experts.LAYERS, experts.SMALL_LAYERS),
        ("eager", "compile"),
    ),
    "moe": Suite(
        "an MoE layer, forward plus backward",
        _layers,
        ("eager", "compile", "liger", "sonicmoe"),
    ),
    "quant": Suite("the casts, cast-back and transpose", _casts, _TILE_PEERS),
    "engram": Suite(
        "Engram's gate and the whole layer",
        _on_each(engram.time_engram, engram.SHAPES, engram.SMALL_SHAPES),
        _TILE_PEERS,
    ),
    "mhc": Suite(
        "the hyper-connection ops and a whole round of a sublayer",
        _on_each(mhc.time_mhc, mhc.SHAPES, mhc.SMALL_SHAPES),
        _TILE_PEERS,
    ),
    "jobs": Suite(
        "a training step on chats, long rows, with adapters and in TRL",
        _jobs,
        ("compile", "liger", "fa4", "torchao"),
        repeats=3,
    ),
    "wide": Suite(
        "other families and sizes, through each interface, beside the stock model",
        lambda selection, setting: wide.time_rows(selection.rows, selection.small, setting),
        ("liger",),
        repeats=3,
    ),
    "step": Suite("a whole training step", _steps, repeats=7),
}
