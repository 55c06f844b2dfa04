"""Times the routing ops of an MoE layer, forward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import warpsmith
from warpsmith.bench import experts
from warpsmith.bench.peers import torch_peers
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import Trial


def _race(
    trial: Trial,
    ours: Callable[[], Any],
    eager: Callable[..., Any],
    inputs: Sequence[Tensor],
    converted: Callable[[Any], Any] = lambda outputs: outputs,
) -> Iterator[list[Record]]:
    peers = torch_peers(eager, trial.setting.peers)
    runs = {"warpsmith": ours} | {name: functools.partial(peer, *inputs) for name, peer in peers.items()}
    return trial.run(
        [Contender(name, run, converted=converted) for name, run in runs.items()],
        lambda: converted(eager(*(x.float() if x.is_floating_point() else x for x in inputs))),
    )


def time_routing(layer: experts.Layer, setting: Setting) -> Iterator[list[Record]]:
    routing, logits = warpsmith.routing, setting.random(layer.tokens, layer.experts)
    x, y = setting.random(layer.tokens, layer.hidden), setting.random(layer.tokens * layer.top, layer.hidden)
    ids, weights = routing.gate(logits, layer.top)
    mapping = routing.expert_mapping(ids, layer.experts)
    tokens, rows, _ = experts.mapping(ids, layer.experts)

    def chosen_bits(gated: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Equal logits may be chosen in any order, so these are compared in place of the ids."""
        return logits.gather(1, gated[0].long()).float().view(torch.int32), gated[1]

    def our_mapping() -> tuple[Tensor, ...]:
        result = routing.expert_mapping(ids, layer.experts)
        return result.pos_to_token, result.token_topk_to_pos, result.expert_end

    yield from _race(
        Trial("gate", layer, setting, "gate"),
        lambda: routing.gate(logits, layer.top),
        functools.partial(experts.gate, top=layer.top),
        [logits],
        chosen_bits,
    )
    yield from _race(
        Trial("expert_mapping", layer, setting, "expert_mapping"),
        our_mapping,
        functools.partial(experts.mapping, experts=layer.experts),
        [ids],
    )
    yield from _race(
        Trial("expand", layer, setting, "expand", x.nbytes + y.nbytes),
        lambda: routing.expand(x, mapping.token_topk_to_pos, mapping.pos_to_expert),
        experts.expand,
        [x, tokens],
    )
    yield from _race(
        Trial("reduce", layer, setting, "reduce", x.nbytes + y.nbytes),
        lambda: routing.reduce(y, mapping.token_topk_to_pos, weights),
        experts.reduce,
        [y, rows, weights],
    )
