"""The seams to TRL, whose trainers go round a model's forward and bring heads of their own.

Each seam replaces a name that TRL looks up at every call. It serves a patched model, and passes the rest on.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpsmith._core.tensors import KERNEL_DTYPES, product_dtype
from warpsmith.hf import guards, scored, switches
from warpsmith.hf.clients import Choices, choices_of, setting
from warpsmith.hf.planner import labelled
from warpsmith.hf.registration import after_import
from warpsmith.layers.head_jsd import token_divergences
from warpsmith.layers.head_logprobs import linear_logprobs
from warpsmith.layers.recipe import precision_for
from warpsmith.layers.transfers import Arriving

#: On a model whose head we serve: whether a training call has asked for that head. None before the first.
_SERVED = "_warpsmith_serves_trl"
_DISTILLED = "_warpsmith_distilled_by_ours"
_IGNORED = -100
_UTILS = "trl.trainer.utils"
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")

# The patched model whose head TRL is about to run, and the policy whose trainer is being built.
_model: ContextVar[Any] = ContextVar("warpsmith TRL model", default=None)
_policy: ContextVar[Choices | None] = ContextVar("warpsmith TRL policy", default=None)


def _patched_within(model: Any) -> Any:
    """The whole model that `patch` has noted, under any wrapper such as PEFT's."""
    return next(filter(choices_of, model.modules()), None) if isinstance(model, nn.Module) else None


def _served_choices() -> Choices | None:
    choices = None if _model.get() is None else choices_of(_model.get())
    return choices if choices is not None and choices.fuses_head else None


def _operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[Any] | None:
    """In the dtype that TRL would multiply them in, if we can take them. ZeRO-3's are gone by the backward pass."""
    given = hidden, weight, bias
    if hasattr(weight, "ds_id") or any(x is not None and guards.tensor_obstacle(x) for x in given):
        return None
    dtype = product_dtype(hidden)
    return [None if x is None else x.to(dtype) for x in given]


def _logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = _STATISTICS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Any, ...] | None:
    """Has the parameters of TRL's function. None leaves the call to that."""
    choices = _served_choices()
    is_restricted = any(each is not None for each in (support_ids, score_ids, vocab_size))
    if choices is None or is_restricted or min(temperature, logit_scale) <= 0:
        return None
    if (operands := _operands(hidden, weight, bias)) is None:
        return None
    wants_more = any(name in outputs for name in _STATISTICS)
    result = linear_logprobs(
        operands[0],
        operands[1],
        targets,
        bias=operands[2],
        temperature=temperature,
        softcap=final_logit_softcapping,
        logit_scale=logit_scale,
        entropy=wants_more,
        precision=precision_for(_model.get(), choices.head_precision),
    )
    statistics = (getattr(result, name) if name in outputs else None for name in _STATISTICS)
    return result.logprobs if wants_more else result, *statistics, None


def _divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
    vocab_size: int | None = None,
) -> tuple[Any, ...] | None:
    """Has the parameters of TRL's function. None leaves the call to that."""
    if _served_choices() is None:
        return None
    vars(_model.get())[_DISTILLED] = False
    if student_final_logit_softcapping or teacher_final_logit_softcapping or vocab_size is not None:
        return None

    def scaled(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> list[Any] | None:
        if scale != 1:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        return _operands(hidden, weight, bias)

    student = scaled(student_hidden, student_weight, student_bias, student_logit_scale)
    with torch.no_grad():
        teacher = scaled(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale)
    if student is None or teacher is None or student[0].dtype != teacher[0].dtype:
        return None
    vars(_model.get())[_DISTILLED] = True
    return token_divergences(student, [None if x is None else x.detach() for x in teacher], beta, temperature)


class _Seam:
    """Takes the place of one of TRL's autograd Functions."""

    def __init__(self, stock: Any, ours: Callable[..., Any]) -> None:
        self.stock, self.ours = stock, ours

    def apply(self, *arguments: Any) -> Any:
        results = self.ours(*arguments)
        return self.stock.apply(*arguments) if results is None else results


class _HeadSeam(_Seam):
    def apply(self, *arguments: Any) -> Any:
        return scored.on_labelled(super().apply, *arguments)


def _replace_function(module: ModuleType, name: str, ours: Callable[..., Any], seam: type[_Seam] = _Seam) -> bool:
    """Only if this release's has the parameters that ours knows. TRL 1.20 lacks the last."""
    forward = getattr(stock := getattr(module, name, None), "forward", None)
    known = list(inspect.signature(ours).parameters)
    if forward is None or list(inspect.signature(forward).parameters)[1:] not in (known, known[:-1]):
        return False
    setattr(module, name, seam(stock, ours))
    return True


def _is_fused_forward(forward: Any) -> bool:
    code = getattr(getattr(forward, "__func__", None), "__code__", None)
    return code is not None and code.co_name == "_fused_forward"


def _positions_read(kwargs: dict[str, Any]) -> Tensor | None:
    """Those whose hidden states the head will score."""
    if (shifted := kwargs.get("shift_labels")) is None and (labels := kwargs.get("labels")) is not None:
        shifted = F.pad(labels[..., 1:], (0, 1), value=_IGNORED)
    return None if shifted is None else shifted != _IGNORED


def _positions_scored(read: Tensor | None, kwargs: dict[str, Any]) -> Arriving | None:
    """None leaves the picking to TRL, whose further ids are by position too."""
    has_ids = any(kwargs.get(name) is not None for name in ("support_ids", "score_ids"))
    if read is None or has_ids or _served_choices() is None or torch.compiler.is_compiling():
        return None
    return Arriving(read[..., :-1] if kwargs.get("shift_labels") is None else read)


def _serve(model: Any) -> None:
    """Wraps the forward that TRL has set on a patched model, to tell the seam its model and the plan its labels."""
    vars(model).pop(_DISTILLED, None)
    if choices_of(model) is None or not _is_fused_forward(vars(model).get("forward")):
        return
    fused_forward = model.forward.__func__

    @functools.wraps(fused_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and not torch.compiler.is_compiling():
            vars(self)[_SERVED] = bool(vars(self).get(_SERVED) or kwargs.get("fused_lm_head"))
        if not kwargs.get("fused_lm_head"):  # As in generation, which may be compiled.
            return fused_forward(self, *args, **kwargs)
        with (
            setting(_model, self),
            labelled(read := _positions_read(kwargs), are_private=True),
            setting(scored.positions, _positions_scored(read, kwargs)),
        ):
            return fused_forward(self, *args, **kwargs)

    model.forward, vars(model)[_SERVED] = MethodType(forward, model), None


def _rename_everywhere(name: str, stock: Any, replacement: Any) -> None:
    """Also in the trainers that have imported it already."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("trl.") and vars(module).get(name) is stock:
            setattr(module, name, replacement)


def _replace_switch(module: ModuleType, name: str, find_changes: Callable[..., Any]) -> None:
    """For a context manager that takes a model and has the parameters of `find_changes`."""
    stock = getattr(module, name, None)
    if stock is None or list(inspect.signature(stock).parameters) != list(
        inspect.signature(find_changes).parameters
    ):
        return

    @contextmanager
    @functools.wraps(stock)
    def switch(model: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        is_served = not torch.is_grad_enabled() and _patched_within(model) is not None
        changes = find_changes(model, *args, **kwargs) if is_served else None
        with stock(model, *args, **kwargs) if changes is None else switches.changed(changes):
            yield

    _rename_everywhere(name, stock, switch)


def _connect_checkpointing(utils: ModuleType) -> None:
    _replace_switch(utils, "disable_gradient_checkpointing", switches.checkpointing_changes)


def _connect_utils(utils: Any, patch: Callable[..., Any]) -> None:
    _replace_switch(utils, "use_adapter", switches.adapter_changes)
    add_head, create_model = (
        getattr(utils, name, None) for name in ("add_fused_lm_head", "create_model_from_path")
    )
    if add_head is not None:
        if _replace_function(utils, "_ChunkedLogProbFunction", _logprobs, _HeadSeam):
            scored.replace_choice(utils)

        @functools.wraps(add_head)
        def add_fused_lm_head(model: Any, *args: Any, **kwargs: Any) -> None:
            add_head(model, *args, **kwargs)
            _serve(model)

        _rename_everywhere("add_fused_lm_head", add_head, add_fused_lm_head)
    if create_model is not None:

        @functools.wraps(create_model)
        def create_model_from_path(*args: Any, **kwargs: Any) -> Any:
            model, policy = create_model(*args, **kwargs), _policy.get()
            return model if policy is None else patch(model, **policy.options)

        _rename_everywhere("create_model_from_path", create_model, create_model_from_path)


def _wrap_method(module: ModuleType, trainer: str, method: str, scope: Callable[[Any], Any]) -> None:
    """Runs the method within `scope(patched)`, where `patched` is its first argument's patched model, or None."""
    if (stock := getattr(owner := getattr(module, trainer, None), method, None)) is None:
        return
    first = [*inspect.signature(stock).parameters, ""][1]

    @functools.wraps(stock)
    def scoped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with scope(_patched_within(args[0] if args else kwargs.get(first))):
            return stock(self, *args, **kwargs)

    setattr(owner, method, scoped)


def _connect_reference(trainer: str, module: ModuleType) -> None:
    """The only model that such a trainer builds, once it is given a policy, is that policy's reference."""
    _wrap_method(module, trainer, "__init__", lambda policy: setting(_policy, policy and choices_of(policy)))


def _connect_distillation(module: ModuleType) -> None:
    if _replace_function(module, "ChunkedDivergenceFunction", _divergence):
        _wrap_method(module, "DistillationTrainer", "_compute_loss", functools.partial(setting, _model))


@functools.cache
def _open_seams(patch: Callable[..., Any]) -> None:
    """TRL imports each trainer on first use, which may come after `patch`."""
    seams: dict[str, Callable[[ModuleType], None]] = {
        _UTILS: functools.partial(_connect_utils, patch=patch),
        "trl.models.utils": _connect_checkpointing,
        "trl.trainer.distillation_trainer": _connect_distillation,
    }
    for name in ("DPO", "KTO", "GRPO", "RLOO"):
        seams[f"trl.trainer.{name.lower()}_trainer"] = functools.partial(_connect_reference, f"{name}Trainer")
    after_import(seams)


def connect(models: Sequence[nn.Module], patch: Callable[..., Any]) -> None:
    """For the whole models that `patch` has just noted. It imports nothing of TRL's."""
    for model in models:
        _open_seams(patch)
        _serve(model)


def has_its_head(model: nn.Module) -> bool:
    """Whether one of TRL's trainers has given the model its fused head, or has distilled into it."""
    attributes = vars(model)
    forwards = (attributes.get(name) for name in ("forward", "_original_forward"))
    return _SERVED in attributes or is_student(model) or any(map(_is_fused_forward, forwards))


def is_student(model: nn.Module) -> bool:
    """Whether the last of TRL's trainers to have the model has run a step of distillation."""
    return _DISTILLED in vars(model)


def obstacle(model: Any) -> str | None:
    """Why our head does not run for a model that `has_its_head`."""
    if is_student(model):
        return None if vars(model)[_DISTILLED] else "TRL's own divergence, for a cap, the dtypes or ZeRO-3"
    if vars(model).get(_SERVED) is False:
        return "no training call has asked for TRL's head; a trainer such as GKD reads whole logits"
    if not isinstance(getattr(sys.modules.get(_UTILS), "_ChunkedLogProbFunction", None), _Seam):
        return f"TRL's own head, since warpsmith does not know that of TRL {sys.modules['trl'].__version__}"
    if _SERVED not in vars(model):
        return "TRL's own head, since patch came after training began"
    if hasattr(weight := model.get_output_embeddings().weight, "ds_id"):
        return "TRL's own head, under ZeRO-3"
    return None if weight.dtype in KERNEL_DTYPES else f"TRL's own head, since its weight is {weight.dtype}"
