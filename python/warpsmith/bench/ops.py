"""Times one op, forward plus backward, after checking it."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import warpsmith
from warpsmith.bench.timing import Contender, device_clock, peak_bytes, race
from warpsmith.bench.workloads import Shape, Workload
from warpsmith.usage import UsageError

# Of the dtype's epsilon, at an element's size plus its row's mean size. FP32 gets more, for its long sums.
_TOLERANCE = {torch.bfloat16: 16, torch.float16: 16, torch.float32: 1024}
_IN_A_ROW = 4


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _agree(results: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    for result, expected in zip(results, exact, strict=True):
        size = expected.abs()
        allowed = (size + size.mean(-1, keepdim=True)).mul_(_TOLERANCE[dtype]).add_(limits.tiny).mul_(limits.eps)
        if not ((result - expected).abs_() <= allowed).all():
            return False
    return True


class _Operands:
    """The inputs and upstream gradients that all contenders share. Some overwrite them, so they can be restored."""

    def __init__(self, workload: Workload, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self._differentiated = workload.differentiated
        self.inputs = workload.inputs(functools.partial(torch.randn, dtype=dtype, device=device), *shape)
        outputs = _as_tuple(workload.ours(*self.inputs))
        self.upstream = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in outputs]
        self._originals = [x.clone() for x in (*self.inputs, *self.upstream)]

    def restore(self) -> None:
        for tensor, original in zip((*self.inputs, *self.upstream), self._originals, strict=True):
            tensor.copy_(original)

    def run(self, function: Callable[..., Any], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
        """The outputs, then the gradients."""
        inputs = [x.to(dtype) if dtype and x.is_floating_point() else x for x in self.inputs]
        sources = [x.detach().requires_grad_() for x in inputs[: self._differentiated]]
        outputs = _as_tuple(function(*sources, *inputs[self._differentiated :]))
        upstream = [g.to(y.dtype) if y.dim() else None for g, y in zip(self.upstream, outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, sources, upstream)
        return *(y.detach() for y in outputs), *gradients


def implementations(workload: Workload, peers: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Ours first, then each peer's."""
    functions = {"warpsmith": workload.ours}
    if "eager" in peers:
        functions["eager"] = workload.eager
    if "compile" in peers:
        torch.compiler.reset()
        functions["compile"] = torch.compile(workload.eager, dynamic=False)
    if "liger" in peers:
        liger = importlib.import_module("liger_kernel.transformers.functional")
        functions["liger"] = functools.partial(workload.liger, liger)
    return functions


def _copy_contender(traffic_bytes: int, device: torch.device) -> Contender:
    source = torch.randint(256, (traffic_bytes // 2,), dtype=torch.uint8, device=device)
    return Contender("copy", functools.partial(torch.empty_like(source).copy_, source))


def _in_a_row(run: Callable[[], Any]) -> None:
    for _ in range(_IN_A_ROW):
        run()


def time_op(
    workload: Workload, shape: Shape, dtype: torch.dtype, device: torch.device, peers: Sequence[str], repeats: int
) -> Iterator[list[dict[str, Any]]]:
    """Yields the records of each race."""
    operands = _Operands(workload, shape, dtype, device)
    exact = operands.run(workload.eager, torch.float64 if dtype == torch.float32 else torch.float32)
    contenders = []
    for name, function in implementations(workload, peers).items():
        run = functools.partial(operands.run, function)
        operands.restore()
        facts: dict[str, Any] = {"correct": _agree(run(), exact, dtype)}
        if name == "warpsmith":
            if not facts["correct"]:
                raise UsageError(f"{workload.name} gave a wrong result on {shape}, so it was not timed")
            facts["backend"] = warpsmith.last_backend(workload.dispatched_as or workload.name)
        operands.restore()
        if (peak := peak_bytes(device, run)) is not None:
            facts["extra_gib"] = (peak - torch.cuda.memory_allocated(device)) / 2**30
        contenders.append(Contender(name, run, operands.restore, facts))
    del exact

    traffic, clock = workload.traffic_bytes(shape, dtype), device_clock(device)
    if traffic:
        contenders.append(_copy_contender(traffic, device))
    records: list[dict[str, Any]] = [
        {"op": workload.name, "shape": list(shape)} | record for record in race(contenders, clock, repeats)
    ]
    if traffic:
        for record in records:
            record["copy_share"] = records[-1]["median_ms"] / record["median_ms"]
            record["gb_per_s"] = traffic / record["median_ms"] / 1e6
    yield records

    if not traffic:
        # Matmuls run into the card's power limit, so a single call's time depends on what ran just before it.
        sustained = race(contenders, lambda run: clock(functools.partial(_in_a_row, run)) / _IN_A_ROW, repeats)
        yield [{"op": f"{workload.name} x{_IN_A_ROW}", "shape": list(shape)} | record for record in sustained]
