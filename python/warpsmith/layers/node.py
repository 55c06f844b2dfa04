"""Runs a layer's steps as one autograd node.

In eager mode the steps call their kernels directly, and the backward pass frees what was kept as it goes. Whatever
watches the dispatcher (torch.compile, `make_fx`, selective checkpointing) sees one operator for each pass instead.
Those operators write none of their arguments, so any result of theirs may be cached.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from warpsmith._core.operator import LIBRARY, operator, quick_apply, refuse_double_backward, refuse_forward_mode
from warpsmith._core.tensors import PLAIN_TYPES, as_matrix, is_autocasting, product_dtype
from warpsmith.layers import accumulation
from warpsmith.layers.buffers import Bundle, dense
from warpsmith.layers.graphs import Graphs
from warpsmith.layers.keeping import Result
from warpsmith.layers.tape import Kept, Program, Slot, Step, Tape, has_saving_hooks
from warpsmith.quant.stochastic import fresh_state
from warpsmith.quant.tensor import QuantizedTensor

_unsafe_view = torch.ops.aten._unsafe_view.default._op


class Inputs:
    """Collects a layer's tensors while its steps are described. `x` is `[..., width]`."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.tensors = x, [x]
        self.is_autocasting = is_autocasting(x)
        #: That of the products' operands.
        self.dtype = product_dtype(x)
        self.random_states: list[Slot] = []

    def add(self, tensor: Tensor) -> Slot:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_random_state(self) -> Slot:
        self.random_states.append(self.add(fresh_state(self.x.device)))
        return self.random_states[-1]

    def optional(self, tensor: Tensor | None) -> Slot | None:
        return None if tensor is None else self.add(tensor)


class _Saved(NamedTuple):
    """In a layout, a tensor by its place among the inputs, the outputs and then the others."""

    source: int


class _SavedQuantized(NamedTuple):
    format: Any
    #: Those of an empty tensor that has the shape, and of the buffers.
    sources: tuple[int, ...]


class _Layout(NamedTuple):
    """What a forward pass kept, less the tensors."""

    kept: list[Kept]
    #: Those of the saved tensors, in order.
    sources: list[int]
    outputs: int
    #: Whether the first output is a matrix that the step returned.
    has_result: bool
    #: Of the others, if they are saved as one buffer.
    bundle: Bundle | None = None


def _pack(kept: Iterable[Kept], known: Sequence[Tensor]) -> tuple[list[Kept], list[int], list[Tensor]]:
    """A layout's `kept` and `sources`, and the kept tensors that are not `known`."""
    sources = {id(tensor): source for source, tensor in enumerate(known)}
    saved: set[int] = set()
    others: list[Tensor] = []

    def place(tensor: Tensor) -> int:
        if (source := sources.get(id(tensor))) is None:
            source = sources[id(tensor)] = len(known) + len(others)
            others.append(tensor)
        saved.add(source)
        return source

    def entry(item: Any) -> Any:
        if isinstance(item, Tensor):
            return _Saved(place(item))
        if isinstance(item, QuantizedTensor):
            shape = item.codes.new_empty((*item.shape, 0))  # A traced graph knows sizes only through tensors.
            return _SavedQuantized(item.format, tuple(map(place, (shape, *item.buffers()))))
        return item

    return [tuple(map(entry, items)) for items in kept], sorted(saved), others


def _unpack(layout: _Layout, tensors: Sequence[Tensor]) -> list[Kept]:
    saved = {source: x if source else as_matrix(x) for source, x in zip(layout.sources, tensors, strict=True)}
    if layout.bundle:
        saved.update(enumerate(layout.bundle.split(tensors[-1]), layout.sources[-1]))

    def item(entry: Any) -> Any:
        if type(entry) is _Saved:
            return saved[entry.source]
        if type(entry) is _SavedQuantized:
            shape, *buffers = (saved[source] for source in entry.sources)
            return QuantizedTensor(entry.format, tuple(shape.shape[:-1]), *buffers)
        return entry

    return [tuple(map(item, entries)) for entries in layout.kept]


def _by_tokens(matrix: Tensor, leading: Sequence[int]) -> Tensor:
    """Makes no view, which autograd would not let a caller change in place."""
    unflattened: Tensor = _unsafe_view(matrix, (*leading, matrix.shape[1]))
    return unflattened


def _forward(program: Program, inputs: Sequence[Tensor], is_traced: bool) -> tuple[list[Tensor], _Layout]:
    """The outputs, and then the other tensors that are kept."""
    tape = Tape(program, inputs[0].shape[:-1], is_traced)
    tape.inputs = as_matrix(inputs[0]), *inputs[1:]
    y = program.step.forward(tape.inputs[0], tape)
    outputs = tape.outputs if y is None else [_by_tokens(y, tape.leading), *tape.outputs]
    kept = tape.kept if program.stores is None else [*tape.stored, tape.inputs]
    kept, sources, others = _pack(kept, (*tape.inputs, *outputs))
    return outputs + others, _Layout(kept, sources, len(outputs), y is not None)


def _backward(
    tape: Tape, program: Program, kept: list[Kept], grads: Sequence[Any], has_result: bool
) -> list[Tensor | None]:
    if program.stores is None:
        tape.kept = kept
    else:
        tape.start_replay(kept.pop(), kept)
        program.step.forward(tape.inputs[0], tape)
    tape.output_gradients = grads[has_result:]
    grad_x = program.step.backward(as_matrix(grads[0]) if has_result else None, tape)
    if tape.wanted[0] and grad_x is not None:
        tape.gradients[0] = _by_tokens(grad_x, tape.leading)
    return tape.gradients


@dataclass
class _Traced:
    program: Program
    #: Every forward pass leaves the same, be its tensors real or fake.
    layout: Any = None


#: By the name with which a graph refers to them.
_TRACED: dict[str, _Traced] = {}


def _name(program: Program, layout: _Layout | None = None) -> str:
    """The same in every process, as a compiler's cache needs. A `layout` is that of an untraced forward pass."""
    name = repr(program) if layout is None else repr((program, layout))
    _TRACED.setdefault(name, _Traced(program, layout))
    return name


def _as_constants(value: Any) -> Any:
    """Records as tuples that start with their class, which torch.compile can hand to a function that it calls."""
    if isinstance(value, int | float):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    if type(value) is tuple:
        return tuple, *map(_as_constants, value)
    if (names := getattr(type(value), "__match_args__", None)) is None:
        return value
    return type(value), *[_as_constants(getattr(value, name)) for name in names]


def _from_constants(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    members = map(_from_constants, value[1:])
    return tuple(members) if value[0] is tuple else value[0](*members)


def _name_of_constants(program: Any) -> str:
    return _name(_from_constants(program))


# As `torch.compiler.assume_constant_result` does, but that imports the compiler.
_name_of_constants._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _unaliased(tensors: Iterable[Any], arguments: Iterable[Tensor | None]) -> list[Tensor]:
    """An operator's results may share no memory with one another or with its arguments."""
    seen = {StorageWeakRef(x.untyped_storage()) for x in arguments if x is not None}
    results = []
    for x in tensors:
        storage = StorageWeakRef(x.untyped_storage())
        results.append(x.clone() if storage in seen else x)
        seen.add(storage)
    return results


# Given fake tensors the steps only allocate, so all their work comes before the `yield`.
@operator("layer_forward")
def _forward_op(inputs: list[Tensor], program: str) -> Iterator[list[Tensor]]:
    traced = _TRACED[program]
    results, traced.layout = _forward(traced.program, inputs, True)
    yield _unaliased(results, inputs)


@operator("layer_backward")
def _backward_op(
    grads: Sequence[Tensor | None], saved: list[Tensor], leading: list[int], name: str
) -> Iterator[list[Tensor]]:
    program, layout = _TRACED[name].program, _TRACED[name].layout
    gradients = _backward(Tape(program, leading, True), program, _unpack(layout, saved), grads, layout.has_result)
    yield _unaliased(itertools.compress(gradients, program.wanted), (*grads, *saved))


def _resolved(tensors: Iterable[Any]) -> list[Any]:
    """The dispatcher would apply a negated view's sign, which no kernel sees."""
    return [x.resolve_neg() if x is not None and x.is_neg() else x for x in tensors]


def _is_watched(x: Tensor) -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or type(x) not in PLAIN_TYPES or x.is_meta


def _forward_in_graph(program: Program, bundles: bool, inputs: Sequence[Tensor]) -> tuple[list[Any], _Layout]:
    results, layout = _forward(program, inputs, False)
    if not bundles or len(others := results[layout.outputs :]) < 2:
        return results, layout
    others, sources = list(map(dense, others)), layout.sources[: 1 - len(others)]
    return [*results[: layout.outputs], others], layout._replace(sources=sources, bundle=Bundle(others))


def _results(program: Program, graphs: Graphs | None, inputs: Sequence[Tensor]) -> tuple[list[Tensor], _Layout]:
    if _is_watched(inputs[0]):
        name = _name(program)
        return _forward_op(list(inputs), name), _TRACED[name].layout
    if graphs is not None:
        # A checkpoint's two runs must save alike, though one may have no graph.
        bundles = not has_saving_hooks()
        if outcome := graphs.call(
            (program, bundles), functools.partial(_forward_in_graph, program, bundles), inputs
        ):
            return outcome
    return _forward(program, inputs, False)


def _gradients(ctx: Any, grads: Sequence[Any]) -> Iterable[Tensor | None]:
    program, layout, leading, saved = ctx.program, ctx.layout, ctx.leading, list(ctx.saved_tensors)
    if _is_watched(grads[0]):
        made = iter(_backward_op(grads, saved, leading, _name(program, None if ctx.is_traced else layout)))
        return [next(made) if is_wanted else None for is_wanted in program.wanted]
    ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.
    targets, tensors = accumulation.targets(ctx.owners), [*grads, *saved]
    del saved

    def backward(tensors: Any) -> tuple[list[Tensor | None], None]:
        tape, kept = Tape(program, leading, False), _unpack(layout, tensors[len(grads) :])
        tape.targets, given = targets, tensors[: len(grads)]
        tensors.clear()  # Each goes with its last use.
        return _backward(tape, program, kept, given, layout.has_result), None

    key = program, leading, layout.bundle and layout.bundle.key
    outcome = None if ctx.graphs is None or targets else ctx.graphs.call(key, backward, tensors)
    return (outcome or backward(tensors))[0]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, graphs: Graphs | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, layout = _results(program, graphs, inputs)
        every = *inputs, *results
        ctx.save_for_backward(*[every[source] for source in layout.sources])
        ctx.program, ctx.graphs, ctx.layout, ctx.leading = program, graphs, layout, inputs[0].shape[:-1]
        ctx.owners, ctx.first = accumulation.owners(inputs), (results[0].shape, results[0].dtype)
        ctx.is_traced = _is_watched(inputs[0])
        ctx.set_materialize_grads(False)
        return tuple(results[: layout.outputs])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        grads = _resolved(given)
        if grads[0] is None:
            if (some := next((grad for grad in grads if grad is not None), None)) is None:
                return (None,) * (2 + len(ctx.program.wanted))
            grads[0] = some.new_zeros(ctx.first[0], dtype=ctx.first[1])
        return None, None, *_gradients(ctx, grads)


_apply = quick_apply(_Node)


def _run(program: Program, inputs: Sequence[Tensor], graphs: Graphs | None = None) -> Sequence[Tensor]:
    refuse_forward_mode("a warpsmith layer", inputs)
    enabled, inputs = torch.is_grad_enabled(), _resolved(inputs)
    wanted, dtypes = tuple([enabled and x.requires_grad for x in inputs]), tuple([x.dtype for x in inputs])
    if any(wanted):
        outputs: Sequence[Tensor] = _apply(Program(*program[:3], wanted, dtypes), graphs, *inputs)
        return outputs
    with torch.no_grad():
        return _results(Program(*program[:2], None, wanted, dtypes), graphs, inputs)[0]


LIBRARY.define("layer(Tensor[] inputs, str program) -> Tensor[]")
LIBRARY.impl("layer", lambda inputs, name: list(_run(_TRACED[name].program, inputs)), "CompositeImplicitAutograd")


def run(
    step: Step, inputs: Inputs, stores: tuple[Result, ...] | None = None, graphs: Graphs | None = None
) -> Sequence[Tensor]:
    """The step's result, shaped like `inputs.x`, and its further outputs.

    With `stores`, only those results and the inputs are kept, and the backward pass replays the forward one.
    """
    program = Program(step, inputs.dtype, stores)
    outputs: Sequence[Tensor]
    if torch.compiler.is_dynamo_compiling():
        outputs = torch.ops.warpsmith.layer(inputs.tensors, _name_of_constants(_as_constants(program)))
    else:
        outputs = _run(program, inputs.tensors, graphs)
    return outputs
