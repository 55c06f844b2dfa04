"""The recipes written out again: operands cast and decoded by `ws.quantize`, and matmuls in FP64."""

import torch
import torch.nn.functional as F

import warpsmith as ws
from warpsmith import reference
from warpsmith._core.native import native
from warpsmith.selftest.compare import evaluate, relative_error, upstream_for

PRECISIONS = ["fp8", "fp8_blockwise", "mxfp8", "mxfp4", "nvfp4"]
# The norm of a layer's error, over that of its unquantized result.
NOISE = {"fp8": 0.12, "fp8_blockwise": 0.12, "mxfp8": 0.12, "mxfp4": 0.5, "nvfp4": 0.5}
SEED = 5


def seeded(function, inputs):
    torch.manual_seed(SEED)
    return evaluate(function, inputs)


def random_states(device):
    """Those of the outer and the inner gradient in a `seeded` backward pass."""
    torch.manual_seed(SEED)
    return torch.randint(2**63 - 1, (2, 2), device=device)


def cast(x, format, state=None, **options):
    q = ws.quantize(x.float(), format, random_state=state if format.stochastic else None, **options)
    return q.dequantize(keep_hadamard=True).double()


def cast_matrices(weights, format):
    options = {"amax": weights.abs().max().float()} if format.rule == "nvfp4" else {}
    return torch.stack([cast(matrix, format, **options) for matrix in weights])


def padded(x, multiple=32):
    return F.pad(x, (0, 0, 0, -len(x) % multiple))


def linear(recipe, x, weight, bias=None):
    grad, state = upstream_for(x.new_empty(len(x), len(weight)), 0), random_states(x.device)[0]
    y = cast(x, recipe.activations[0]) @ cast(weight, recipe.weights[0]).T
    by_tokens = cast(padded(grad), recipe.gradients[1], state).T @ cast(padded(x), recipe.activations[1])
    results = {
        "output 0": y if bias is None else y + bias,
        "gradient of x": cast(grad, recipe.gradients[0], state) @ cast(weight, recipe.weights[1]),
        "gradient of weight": by_tokens,
    }
    return results if bias is None else results | {"gradient of bias": grad.double().sum(0)}


class Rows:
    """Each expert's slots, and then rows of zeros up to a multiple of `alignment`."""

    def __init__(self, ids, experts, alignment):
        slots, self.spans = [], []
        for expert in range(experts):
            own = (ids.flatten() == expert).nonzero().flatten().tolist()
            self.spans.append(slice(len(slots), len(slots) + len(own) + -len(own) % alignment))
            slots += own + [-1] * (-len(own) % alignment)
        total = (ids.numel() + (alignment - 1) * experts) // alignment * alignment
        self.slots = torch.tensor(slots + [-1] * (total - len(slots)), dtype=torch.long, device=ids.device)
        self.live, self.tokens = self.slots[:, None] >= 0, self.slots.clamp(min=0) // ids.shape[1]
        self.count = len(ids)

    def of(self, by_token):
        return by_token[self.tokens] * self.live

    def to_tokens(self, rows):
        return rows.new_zeros(self.count, rows.shape[1]).index_add(0, self.tokens, rows * self.live)

    def product(self, rows, matrices, bias=None):
        out = rows.new_zeros(len(rows), matrices.shape[2])
        for expert, span in enumerate(self.spans):
            out[span] = rows[span] @ matrices[expert] + (0 if bias is None else bias[expert])
        return out * self.live

    def outer(self, a, b):
        return torch.stack([a[span].T @ b[span] for span in self.spans])

    def sums(self, rows):
        return torch.stack([rows[span].sum(0) for span in self.spans])


def moe(recipe, x, gate_up, down, expert_ids, expert_weights, gate_up_bias=None, down_bias=None, **options):
    """With `dense`, the one expert is a plain MLP, whose input is cast in both directions from its floats."""
    transposed, glu, dense = options.get("transposed"), options.get("glu", ws.Glu()), options.get("dense")
    rows, (outer, inner) = Rows(expert_ids, len(gate_up), 32 if dense else 128), random_states(x.device)
    grad, scale = upstream_for(x, 0), expert_weights.flatten()[rows.slots, None].double() * rows.live

    def forward_and_backward(weights):
        rowwise, columnwise = (cast_matrices(weights, format) for format in recipe.weights)
        return (columnwise, rowwise.mT) if transposed else (rowwise.mT, columnwise)

    def rounded(values, dtype=torch.bfloat16):
        return values.to(dtype).double()

    x_formats = recipe.activations
    kept_x = x if dense else cast(x, recipe.kept)
    if recipe.is_fp8 and not dense:
        x_formats = [format.replace(rule="ceil") for format in x_formats]
        kept_x = cast(x, x_formats[0])
    (first, first_back), (second, second_back) = forward_and_backward(gate_up), forward_and_backward(down)
    inner_dtype = torch.bfloat16 if gate_up_bias is None else x.dtype
    preactivation = rounded(rows.product(rows.of(cast(x, x_formats[0])), first, gate_up_bias), inner_dtype)
    activation = cast(rounded(reference.gated(preactivation, glu), inner_dtype), recipe.activations[0])
    y = rows.to_tokens(scale * rounded(rows.product(activation, second, down_bias), x.dtype))

    grad_activation = rounded(rows.product(rows.of(cast(grad, recipe.gradients[0], outer)), second_back))
    kept = cast(preactivation, recipe.kept)
    fuses = ws.quant.fuses_glu_backward(recipe.kept, *recipe.gradients, second.shape[1], glu)
    kept = (kept if fuses else rounded(kept)).requires_grad_()
    activation = reference.gated(kept, glu)
    grad_kept = rounded(torch.autograd.grad(activation, kept, scale * grad_activation)[0])
    activation = activation.detach()
    dots = (grad_activation * activation).sum(1, keepdim=True)
    if down_bias is not None:
        dots += rows.product(rows.of(grad.double()), down_bias[..., None].double())
    grad_rows = rows.product(cast(grad_kept, recipe.gradients[0], inner), first_back)
    grad_gate_up = rows.outer(cast(grad_kept, recipe.gradients[1], inner), cast(rows.of(kept_x), x_formats[1]))
    scaled = cast(rounded(scale * activation), recipe.activations[1])
    grad_down = rows.outer(cast(rows.of(grad), recipe.gradients[1], outer), scaled)
    by_slot = dots.new_zeros(expert_ids.numel()).index_add(0, rows.slots.clamp(min=0), (dots * rows.live)[:, 0])
    gradients = {
        "x": rows.to_tokens(rounded(grad_rows, x.dtype)),
        "gate_up": grad_gate_up.mT if transposed else grad_gate_up,
        "down": grad_down.mT if transposed else grad_down,
        "expert_weights": by_slot.view(expert_ids.shape),
        "gate_up_bias": rows.sums(grad_kept),
        "down_bias": rows.sums(scale * rows.of(grad)),
    }
    return {"output 0": y} | {f"gradient of {name}": gradient for name, gradient in gradients.items()}


def assert_emulated(actual, emulated):
    """In norm, since a sum's last bit may move a value of an inner cast to the next code.

    Leaving one operand unquantized would cost 2.6% in 8 bits and over 9% in 4.
    """
    for name, result in actual.items():
        assert relative_error(result, emulated[name]) < (0.02 if result.is_cuda else 0.005), name


def assert_near_unquantized(actual, exact, precision):
    for name, result in actual.items():
        assert relative_error(result, exact[name]) < NOISE[precision], name


class WeightCasts:
    """Counts the calls of the casting kernel that read one of these tensors."""

    def __init__(self, monkeypatch, *weights):
        self.count, quantize = 0, native.quantize

        def counted(x, *arguments):
            self.count += any(x.untyped_storage() is weight.untyped_storage() for weight in weights)
            quantize(x, *arguments)

        monkeypatch.setattr(native, "quantize", counted)

    def take(self):
        count, self.count = self.count, 0
        return count
