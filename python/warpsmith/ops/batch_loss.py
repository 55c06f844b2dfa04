"""The steps of cross-entropy, shared by its plain and fused forms, on a whole batch or on one rank's shard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_operand, require_optional_tensors
from warpsmith._core.native import native
from warpsmith._core.tensors import new_fp32, new_workspace

_WORKSPACE_BYTES: int = native.cross_entropy_workspace_bytes()

# The `totals` vector of include/warpsmith/loss.hpp.
LOSS_SCALE, Z_LOSS_SCALE, CLASS_WEIGHT_SUM, KEPT_ROWS, TOTALS_SIZE = range(5)
SUMMARY_FLOATS = 9  # Its kRowSummaryFloats.
ALL = slice(None)
_KERNEL_OPTIONS = 7  # The leading `LossOptions`, up to the backend.


class LossOptions(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    token_scaling: bool = False
    backend: str = ""
    wants_z_loss: bool = False
    wants_accuracy: bool = False
    wants_predicted: bool = False
    wants_moments: bool = False
    logit_scale: float = 1.0
    #: The names of the process groups that divide the tokens, and of those that divide the classes.
    token_groups: Sequence[str] | None = None
    class_groups: Sequence[str] | None = None
    #: Where classes are divided: this rank's first, and the number on all ranks.
    first_class: int = 0
    classes: int | None = None

    @property
    def needs_summaries(self) -> bool:
        """Only the kernels for bands of classes have these options."""
        return self.wants_moments or self.logit_scale != 1 or self.classes is not None


class CrossEntropyOutput(NamedTuple):
    """What a loss returns once any `return_*` flag is set. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None
    token_accuracy: Tensor | None
    predicted_tokens: Tensor | None


class Moments(NamedTuple):
    """A `RowDistribution` of include/warpsmith/loss.hpp. Only the entropy has a gradient."""

    entropy: Tensor | None = None
    log_sum_squares: Tensor | None = None
    mean_logit: Tensor | None = None


class Upstream(NamedTuple):
    """The gradients of the loss, where None means 1, and of each row's entropy."""

    loss: Tensor | None = None
    entropy: Tensor | None = None

    def of(self, rows: slice) -> "Upstream":
        return Upstream(*(x if x is None or x.dim() == 0 else x[rows] for x in self))


def allocate_results(like: Tensor, rows: int, options: LossOptions) -> CrossEntropyOutput:
    loss = like.new_empty((rows,) if options.reduction == "none" else (), dtype=torch.float32)
    predicted = like.new_empty(rows, dtype=torch.int64) if options.wants_predicted else None
    z_loss = torch.empty_like(loss) if options.wants_z_loss else None
    return CrossEntropyOutput(loss, z_loss, torch.empty_like(loss) if options.wants_accuracy else None, predicted)


def allocate_moments(like: Tensor, rows: int, options: LossOptions) -> Moments:
    return Moments(*[new_fp32(like, rows) for _ in Moments._fields if options.wants_moments])


def kernel_target(target: Tensor) -> Tensor:
    """`target` in an integer dtype that the kernels read."""
    narrow = isinstance(target, Tensor) and target.dtype in (torch.uint8, torch.int8, torch.int16)
    return target.long() if narrow else target


def flat_labels(op: str, labels: Tensor | None, rows: Tensor) -> Tensor | None:
    """`labels`, one for each of the `rows` `[..., N]`, as a vector that the kernels read."""
    if labels is None:
        return None
    require_optional_tensors(op, labels=labels)
    labels = kernel_target(labels)
    require_operand(op, "labels", labels, rows.shape[:-1], (torch.int64, torch.int32), rows)
    return labels.reshape(-1)


def public_results(
    results: CrossEntropyOutput, options: LossOptions, z_loss_dtype: torch.dtype
) -> Tensor | CrossEntropyOutput:
    if not (options.wants_z_loss or options.wants_accuracy or options.wants_predicted):
        return results.loss
    loss, z_loss, accuracy, predicted = results
    return CrossEntropyOutput(loss, None if z_loss is None else z_loss.to(z_loss_dtype), accuracy, predicted)


def _summed(x: Tensor, groups: Sequence[str]) -> Tensor:
    collectives = torch.ops._c10d_functional
    for name in groups:
        x = collectives.wait_tensor(collectives.all_reduce(x, "sum", name))
    return x


def _gathered(x: Tensor, groups: Sequence[str]) -> Tensor:
    collectives = torch.ops._c10d_functional
    for name in groups:
        ranks = torch._C._distributed_c10d._resolve_process_group(name).size()  # type: ignore[arg-type]
        x = collectives.wait_tensor(collectives.all_gather_into_tensor(x, ranks, name))
    return x


class Labels(NamedTuple):
    """What every step needs, in the backward pass too."""

    target: Tensor
    weight: Tensor | None
    totals: Tensor
    #: On all ranks.
    classes: int
    options: LossOptions

    @property
    def scales(self) -> Tensor:
        """Those of each row's loss and z-loss, as a view of the totals."""
        return self.totals[LOSS_SCALE : Z_LOSS_SCALE + 1]

    def of(self, rows: slice) -> tuple[Any, ...]:
        """The leading arguments of each kernel."""
        target = self.target if rows is ALL else self.target[rows]
        return target, self.weight, self.totals, *self.options[:_KERNEL_OPTIONS]

    def band(self, rows: slice, logits: Tensor, start: int) -> tuple[Any, ...]:
        """Those of the kernels for a band, which begins at class `start` of this rank's."""
        return *self.of(rows), logits, self.options.first_class + start, self.classes, self.options.logit_scale

    def summarise(self, rows: slice, logits: Tensor, start: int, out: Tensor) -> None:
        native.cross_entropy_summarise(*self.band(rows, logits, start), out, self.options.wants_moments)

    def write_gradient(
        self, rows: slice, logits: Tensor, start: int, summaries: Tensor, upstream: Upstream, out: Tensor
    ) -> None:
        if logits.shape[1] > 0:
            native.cross_entropy_band_backward(*self.band(rows, logits, start), summaries, *upstream, out)


class BatchLoss:
    """Fills `results` for one batch: construct it, add every row once, then `finish`.

    Means and sums are over all ranks' tokens.
    """

    def __init__(self, results: Sequence[Any], labels: Labels, moments: Sequence[Any] = (None,) * 3) -> None:
        self._results, self.labels, options = results, labels, labels.options
        self._workspace = new_workspace(labels.totals, _WORKSPACE_BYTES)
        native.cross_entropy_totals(*labels.of(ALL), labels.classes, self._workspace)
        self._by_row: list[Tensor | None] = [*results, *moments]
        if options.reduction != "none":
            self._by_row[:3] = [None if x is None else x.new_empty(labels.target.shape[0]) for x in results[:3]]
            if options.token_groups and (options.reduction == "mean" or options.wants_accuracy):
                self._share_totals(options.token_groups)

    def _share_totals(self, groups: Sequence[str]) -> None:
        totals, options = self.labels.totals, self.labels.options
        kept = totals[KEPT_ROWS]
        sums = _summed(torch.stack((torch.where(kept > 0, 1 / totals[LOSS_SCALE], 0), kept)), groups)
        totals[KEPT_ROWS] = sums[1]
        if options.reduction == "mean":
            self.labels.scales.copy_(torch.where(sums[1] > 0, 1 / sums, 0))

    def _outputs(self, rows: slice) -> list[Tensor | None]:
        return self._by_row if rows is ALL else [None if x is None else x[rows] for x in self._by_row]

    def add_rows(
        self,
        rows: slice,
        logits: Tensor,
        statistics: Tensor | None = None,
        upstream: Upstream = Upstream(),  # noqa: B008  # It is immutable.
        grad_logits: Tensor | None = None,
    ) -> None:
        """Takes all of this rank's classes. Where the options need summaries, those are the `statistics`."""
        labels, options = self.labels, self.labels.options
        if not options.needs_summaries:
            outputs = *self._outputs(rows)[:4], statistics
            native.cross_entropy_rows(*labels.of(rows), logits, *outputs, upstream.loss, grad_logits)
            return
        parts = labels.totals.new_empty((1, logits.shape[0], SUMMARY_FLOATS))
        if logits.shape[1] > 0:
            labels.summarise(rows, logits, 0, parts[0])
        else:  # The summary of no classes.
            native.cross_entropy_merge(*labels.of(rows), parts[:0], labels.classes, parts[0], *[None] * 7)
        merged = self.add_summaries(rows, _gathered(parts, options.class_groups or ()), statistics)
        if grad_logits is not None:
            labels.write_gradient(rows, logits, 0, merged, upstream, grad_logits)

    def add_summaries(self, rows: slice, parts: Tensor, out: Tensor | None = None) -> Tensor:
        """Takes those of every band of classes, and returns them merged."""
        merged = parts.new_empty(parts.shape[1:]) if out is None else out
        native.cross_entropy_merge(*self.labels.of(rows), parts, self.labels.classes, merged, *self._outputs(rows))
        return merged

    def add_exponentials(
        self, rows: slice, exponentials: Sequence[Any], upstream: Upstream, are_cast: bool = False
    ) -> Tensor:
        """Takes the inputs of a `CrossEntropyExponentials` or its cast kind, and returns its `row_scale`."""
        loss, z_loss, *_ = self._outputs(rows)
        row_scale = self.labels.totals.new_empty(rows.stop - rows.start)
        entry = native.cross_entropy_cast_exponentials if are_cast else native.cross_entropy_exponentials
        entry(*self.labels.of(rows), *exponentials, loss, z_loss, upstream.loss, row_scale)
        return row_scale

    def finish(self) -> None:
        options = self.labels.options
        if options.reduction == "none":
            return
        terms = *self._by_row[:3], *self._results[:3]
        native.cross_entropy_reduce(*terms, self.labels.totals, self._workspace, options.backend)
        if options.token_groups:
            own = [term for term in self._results[:3] if term is not None]
            for term, total in zip(own, _summed(torch.stack(own), options.token_groups), strict=True):
                term.copy_(total)
