"""A projection, the dense MLP and the decoder layer."""

import functools
from typing import Any

from torch import Tensor

from warpsmith.hf import brief, guards, steps, stored
from warpsmith.hf.checkpointing import checkpointed, stock_forward
from warpsmith.hf.forwards.attention import cached
from warpsmith.hf.forwards.sparse import show_routing
from warpsmith.hf.guards import Obstacle
from warpsmith.hf.likeness import Member
from warpsmith.hf.masks import PlannedMask
from warpsmith.hf.parts import Layer
from warpsmith.hf.sites import Site, site_of
from warpsmith.layers.keeping import Budget
from warpsmith.layers.linear import linear
from warpsmith.layers.mlp import SparseBlock
from warpsmith.layers.node import Inputs, run
from warpsmith.layers.norm import Norm
from warpsmith.layers.recipe import Recipe, precision_for
from warpsmith.ops.activation import geglu, swiglu
from warpsmith.ops.glu import Glu
from warpsmith.ops.norm import NormAndResidual, add_rms_norm


def projection(self: Any, recipe: Recipe, input: Tensor) -> Any:
    """An `nn.Linear` in a recipe, where the module round it calls it."""
    try:  # What the stock matmul would refuse is left for it to refuse.
        stored.require_plain_linear(self)
        weight = stored.floats(steps.inputs_for(input), self)
    except Obstacle:
        return type(self).forward(self, input)
    if not guards.is_stock_class(self) or input.shape[-1:] != weight.shape[1:]:
        return type(self).forward(self, input)
    return linear(input, weight, self.bias, precision=precision_for(self, recipe))


def _separate_mlp(self: Any, site: Site, glu: Glu, x: Tensor) -> Any:
    halves = [getattr(self, name)(x) for name in site.kind.inputs]
    if halves[0].dtype != halves[-1].dtype or any(map(guards.tensor_obstacle, halves)):
        gate, up = halves if len(halves) > 1 else halves[0].chunk(2, -1)
        activation = (
            getattr(self, site.kind.activation)(gate * glu.gate_scale if site.kind.is_scaled else gate) * up
        )
    elif glu.activation == "silu":
        activation = swiglu(*halves, gate_multiplier=glu.gate_scale)
    else:
        activation = geglu(*halves, approximate="tanh" if glu.activation == "gelu_tanh" else "none")
    return self.down_proj(activation)


def mlp(self: Any, site: Site, /, *args: Tensor, **kwargs: Tensor) -> Any:
    x, glu = site.only_argument(args, kwargs), None
    if brief.calls_projections(self, site, x):
        return type(self).forward(self, x)
    try:
        inputs, glu = steps.inputs_for(x), steps.mlp_glu(self, site.kind)
        step = steps.mlp(inputs, self, site)
    except Obstacle:
        if glu is None:
            return type(self).forward(self, x)
        output = _separate_mlp(self, site, glu, x)
    else:
        (output,) = run(step, inputs)
    return output * self.down_multiplier if site.kind.is_scaled else output


def whole_layer(
    self: Any,
    site: Site,
    x: Tensor,
    arguments: dict[str, Any],
    budget: Budget | None = None,
    read: Tensor | None = None,
    member: Member | None = None,
) -> Any:
    """The layer as one node, or None if it cannot be. With a `budget`, that node does the checkpointing.

    If only the results of the tokens in `read` matter, the others may be zeros.
    """
    if not isinstance(mask := arguments.get("attention_mask"), PlannedMask):
        return None
    try:
        inputs = steps.inputs_for(x)
        describe = functools.partial(steps.decoder_layer, inputs, self, site, arguments)
        tables = arguments.get("position_embeddings")
        shared = *mask.tensors, *(tables if isinstance(tables, tuple) else ())
        step = member.describe(inputs, shared, describe) if member else describe()
    except Obstacle:
        return None
    column = x.shape[:-1].numel() * inputs.dtype.itemsize
    sizes = {name: column * width for name, width in step.result_widths(inputs.tensors).items()}
    stores = budget.choose(x, sizes) if budget else None
    # A graph would skip a recipe's reuse of its weights' casts, and its draws from PyTorch's generator.
    has_graph = mask.graphs and not step.is_quantized and mask.graphs.takes(inputs.tensors, sizes, stores)
    shows_routing = isinstance(step.mlp, SparseBlock) and step.mlp.shows_routing
    if read is not None and not (has_graph or shows_routing):  # The graph of the other layers saves more.
        step = step._replace(read=inputs.add(read.to(x.device)))
    y, *others = run(step, inputs, stores, mask.graphs if has_graph else None)
    if step.attention.shows_keys:
        cached(self.self_attn, site_of(self.self_attn), others[:2], dict(arguments))
    if shows_routing:
        block = self._modules[site.kind.mlp]
        show_routing(block, site_of(block), x, others[-3:])
    return y


def residual_norms(inputs: Inputs, self: Any, kind: Layer) -> tuple[Norm, Norm]:
    if "self_attn" not in self._modules:
        raise Obstacle("has another mixer than attention")
    return steps.norm(inputs, self, "input_layernorm"), steps.norm(inputs, self, kind.second_norm)


def _branch(self: Any, kind: Layer, index: int, output: Any) -> Any:
    if isinstance(output, tuple):  # With the attention's or the router's weights.
        output = output[0]
    if kind.ends:
        output = getattr(self, kind.ends[index])(output)
    return output * self.residual_multiplier if kind.is_scaled else output


@checkpointed
def layer(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {"attention_mask": None, **site.by_name(args, kwargs)}
    x, kind = kwargs.pop("hidden_states"), site.kind
    if (y := whole_layer(self, site, x, kwargs)) is not None:
        return y
    if brief.is_brief(self, site, x):
        return stock_forward(self, site)(self, x, **kwargs)
    try:
        inputs = steps.inputs_for(x)
        first, second = residual_norms(inputs, self, kind)
    except Obstacle:
        return stock_forward(self, site)(self, x, **kwargs)
    for name in kind.withholds:
        kwargs.pop(name, None)
    weights = [None if norm.weight is None else inputs.tensors[norm.weight] for norm in (first, second)]
    normed, residual = NormAndResidual.apply(x, weights[0], *first[1:])
    attended = _branch(self, kind, 0, self.self_attn(hidden_states=normed, **kwargs))
    options: dict[str, Any] = {"offset": second.offset, "casting_mode": second.casting}
    normed, residual = add_rms_norm(attended, residual, weights[1], second.eps, **options)
    output = _branch(self, kind, 1, getattr(self, kind.mlp)(normed))
    return residual + (output if output.dim() == residual.dim() else output.view(residual.shape))
