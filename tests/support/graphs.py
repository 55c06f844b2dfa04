"""Stands in for CUDA graphs on the CPU. A replay runs the pass again, between the same buffers."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from warpsmith.hf.planner import Planner
from warpsmith.layers import graphs, node
from warpsmith.layers.buffers import dense

_FORWARD, _CAPTURE = node._forward, graphs._DeviceGraphs._capture


def _flat(results):
    return [x for each in results if each is not None for x in (each if isinstance(each, list) else [each])]


def _capture(self, function, tensors, result_bytes):
    graph = SimpleNamespace(block=getattr(self._latest, "block", None))

    def recorded(inputs):
        for own, given in zip(_flat(inputs), _flat(tensors), strict=True):
            own.copy_(given)
        results, note = function(inputs.copy())
        results = [dense(x).clone() if isinstance(x, torch.Tensor) else x for x in results]

        @torch.inference_mode(False)
        @torch.no_grad()
        def replay():
            with mock.patch.object(node, "_forward", _FORWARD):
                made = function(inputs.copy())[0]
            for own, new in zip(_flat(results), _flat(made), strict=True):
                own.copy_(new)
            graph.block.fill_(255)

        graph.replay = replay
        return results, note

    @contextlib.contextmanager
    def capturing(room):
        with torch.inference_mode(False), torch.no_grad():
            graph.block = torch.empty(room, dtype=torch.uint8) if graph.block is None else graph.block
            yield graph
        self._latest, self._block_address, self._block_size = graph, graph.block.data_ptr(), len(graph.block)

    with mock.patch.object(self, "_capturing", capturing):
        return _CAPTURE(self, recorded, tensors, result_bytes)


def emulate_graphs(monkeypatch):
    suits = Planner._suits_graphs
    monkeypatch.setattr(Planner, "_suits_graphs", lambda self, _: suits(self, torch.device("cuda")))
    monkeypatch.setattr(graphs, "_is_in_order", lambda _: True)
    monkeypatch.setattr(graphs._DeviceGraphs, "_capture", _capture)
