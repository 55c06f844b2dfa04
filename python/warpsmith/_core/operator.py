"""Turns a compiled function into a differentiable `torch.ops.warpsmith` operator."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpsmith._core.records import Signature, schema_type
from warpsmith._core.tensors import is_fake

LIBRARY = torch.library.Library("warpsmith", "DEF")

Parameters = ParamSpec("Parameters")
Outputs = TypeVar("Outputs")
Function = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]
Operator = Callable[..., Outputs]


class _Definition(NamedTuple):
    function: Function
    #: The names of the schema's arguments, which `call` takes.
    arguments: list[str]
    call: Function
    schema: str


_DEFINITIONS: dict[Function, _Definition] = {}


def refuse_double_backward() -> None:
    """Call first in a backward pass: its kernels record no graph, so second derivatives would be silently 0."""
    if torch.is_grad_enabled():
        raise RuntimeError("warpsmith ops have no second derivative, so create_graph=True is not supported")


def is_transformed() -> bool:
    """Whether a forward-mode derivative or a `torch.func` transform may be under way. No op supports either."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _tensors(arguments: Iterable[Any]) -> list[Tensor]:
    items = [
        x for argument in arguments for x in (argument if isinstance(argument, (list, tuple)) else (argument,))
    ]
    return [x for x in items if isinstance(x, Tensor)]


def refuse_forward_mode(name: str, arguments: Iterable[Any]) -> None:
    """A kernel would drop its arguments' tangents, which PyTorch takes for a derivative of 0."""
    if forward_ad._current_level < 0:
        return
    has_tangent = (forward_ad.unpack_dual(x).tangent is not None for x in _tensors(arguments))
    if torch._C._are_functorch_transforms_active() or any(has_tangent):
        raise NotImplementedError(f"{name} has no forward-mode derivative, so jvp and jacfwd are not supported")


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, less what that adds for `torch.func`, whose transforms it refuses with a clear error."""
    apply = super(torch.autograd.Function, function).apply
    return lambda *args: (function.apply if torch._C._are_functorch_transforms_active() else apply)(*args)


def _packed(*values: Any) -> tuple[Any, ...]:
    return values


def _picker(names: list[str], chosen: list[str]) -> Function:
    """Takes a tuple of the chosen values out of a tuple of all."""
    places = [names.index(name) for name in chosen]
    return itemgetter(*places) if len(places) > 1 else lambda values: (values[places[0]],) if places else ()


def _by_name(backward: Any, types: dict[str, str], outputs: Sequence[str]) -> tuple[Any, Any]:
    """The `save` and `backward` that keep what the parameters of `backward` name, and hand it over."""
    if backward is None:
        return None, None
    names, grads, needs = [*outputs, *types], [f"grad_{x}" for x in outputs], [f"needs_{x}" for x in types]
    options = [name for name, kind in types.items() if "Tensor" not in kind]
    if backward in _DEFINITIONS:
        wanted, backward = _DEFINITIONS[backward].arguments, _DEFINITIONS[backward].call
    else:
        spec = inspect.getfullargspec(backward)
        wanted = spec.args + (options if spec.varargs else [])
    tensors = [name for name in wanted if name in names and name not in options]
    constants = [name for name, grad in zip(outputs, grads, strict=True) if grad not in wanted]
    tensors_of, options_of, constants_of = (_picker(names, each) for each in (tensors, options, constants))
    arguments_of = _picker([*grads, *needs, *tensors, *options], wanted)

    def save(ctx: Any, results: Any, *args: Any) -> None:
        values = (*results, *args) if type(results) is tuple else (results, *args)
        if constants:
            ctx.mark_non_differentiable(*[x for x in constants_of(values) if x is not None])
        ctx.save_for_backward(*tensors_of(values))
        ctx.options = options_of(values)

    def run(ctx: Any, *given: Tensor | None) -> Any:
        return backward(*arguments_of((*given, *ctx.needs_input_grad, *ctx.saved_tensors, *ctx.options)))

    return save, run


def _register(schema: str, allocate: Function, kernel: Function, save: Any, backward: Function | None) -> Function:
    """Returns the quickest way to call the operator."""
    name = LIBRARY.define(schema)
    overload = getattr(torch.ops.warpsmith, name).default
    dispatch, nones = overload._op, (None,) * len(overload._schema.arguments)
    written = [index for index, argument in enumerate(overload._schema.arguments) if argument.is_write]

    def forward(ctx: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            outputs = dispatch(*args)
        ctx.set_materialize_grads(False)
        if save is not None:
            save(ctx, outputs, *args)
        return outputs

    def padded_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        if backward is None:
            raise RuntimeError(f"torch.ops.warpsmith.{name} has no derivative")
        refuse_double_backward()
        leading = backward(ctx, *grads) if grads[0] is not None or _tensors(grads) else ()
        leading = leading if type(leading) is tuple else (leading,)
        return leading + nones[len(leading) :]

    # A plain Function costs about half the host time of torch.library.register_autograd.
    members = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
    apply = quick_apply(type(f"warpsmith_{name}", (torch.autograd.Function,), members))

    def with_autograd(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_forward_mode(f"torch.ops.warpsmith.{name}", args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return apply(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return dispatch(*args)

    def writing_kernel(*args: Any) -> Any:
        outputs = kernel(*args)
        torch.autograd.graph.increment_version(_tensors([args[index] for index in written]))
        return outputs

    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, writing_kernel if written else kernel, key)
    LIBRARY.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(overload, allocate, lib=LIBRARY)
    # Either way the dispatcher sees the operator, so tracing and selective checkpointing do too.
    return lambda *args: overload(*args) if torch.compiler.is_compiling() else with_autograd(*args)


def _schema(name: str, types: dict[str, str], returns: Iterable[str | None]) -> str:
    arguments = (f"{kind.replace('!', f'{argument}!')} {argument}" for argument, kind in types.items())
    return f"{name}({', '.join(arguments)}) -> ({', '.join(filter(None, returns))})"


def operator(
    name: str, outputs: str = "y", backward: Function | None = None, save: Function | None = None
) -> Callable[[Callable[Parameters, Iterator[Outputs]]], Callable[Parameters, Outputs]]:
    """Makes an operator of a function that yields its empty outputs, and then fills them.

    The annotations give the schema. Fake tensors run only as far as the `yield`, so what comes before it must
    take them, as a `Product` does.

    `backward`, an operator or a plain function, returns the gradients of the leading arguments. Its parameters say
    by their names what it is handed, and so what is saved: an argument, one of the `outputs`, `grad_<output>`,
    which may be None, `needs_<argument>`, or as `*options` all the arguments that are no tensors. An output whose
    gradient it does not take is a constant. Where what is kept depends on the call,
    `save(ctx, outputs, *arguments)` keeps it for a `backward(ctx, *grads)`.
    """

    def define(function: Function) -> Function:
        signature, (result,) = Signature(function), get_args(get_type_hints(function)["return"])
        start, records = signature.rebuilding(function), signature.rebuilding(_packed)
        returns = get_args(result) if get_origin(result) is tuple else [result]
        record = Signature(result) if hasattr(result, "_fields") else None
        flat, whole = (record.taking_apart(_packed), record.rebuilding(result)) if record else (None, None)

        def allocate(*args: Any) -> Any:
            return flat(*next(start(*args))) if flat else next(start(*args))

        def kernel(*args: Any) -> Any:
            results = next(steps := start(*args))
            next(steps, None)
            return flat(*results) if flat else results

        def save_records(ctx: Any, results: Any, *args: Any) -> None:
            save(ctx, whole(*results) if whole else results, *records(*args))  # type: ignore[misc]

        passes = (save_records, backward) if save else _by_name(backward, signature.types, outputs.split())
        schema = _schema(name, signature.types, record.types.values() if record else map(schema_type, returns))
        call = _register(schema, allocate, kernel, *passes)
        public: Function = signature.taking_apart((lambda *args: whole(*call(*args))) if whole else call)
        _DEFINITIONS[public] = _Definition(function, list(signature.types), call, schema)
        return public

    return define


def fingerprint() -> int:
    """Changes with any operator's schema."""
    return zlib.crc32("".join(sorted(each.schema for each in _DEFINITIONS.values())).encode())


def unwrapped(op: Operator[Outputs]) -> Operator[Outputs]:
    """An operator less autograd and the dispatcher, for the steps of a layer. Its first argument is a tensor, and
    if that is fake it only allocates.
    """
    function = _DEFINITIONS[op].function

    def run(*args: Any) -> Any:
        results = next(steps := function(*args))
        if not is_fake(args[0]):
            next(steps, None)
        return results

    return run
