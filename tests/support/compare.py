"""Running a function forward and backward, and comparing the results with an FP64 oracle."""

import torch

NOT_DIFFERENTIATED = ("cos", "sin", "class_weight")


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def leaves(inputs, dtype=None):
    """The inputs as fresh leaves, with their strides unless they change dtype."""
    return {
        name: value.detach().to(dtype or value.dtype).requires_grad_(name not in NOT_DIFFERENTIATED)
        if is_float(value)
        else value
        for name, value in inputs.items()
    }


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def upstream_for(output, index):
    """The same values whatever the output's dtype: every 16-bit float holds them exactly."""
    generator = torch.Generator(output.device).manual_seed(1000 + index)
    steps = torch.randn(output.shape, generator=generator, device=output.device).mul(32).round().clamp(-127, 127)
    return (steps / 32 if output.dim() else steps * 0 + 0.75).to(output.dtype)


def evaluate(function, inputs, dtype=None, upstream=upstream_for):
    """The outputs and the inputs' gradients, by name."""
    inputs = leaves(inputs, dtype)
    outputs = as_tuple(function(**inputs))
    sources = {name: value for name, value in inputs.items() if is_float(value) and value.requires_grad}
    grads = torch.autograd.grad(outputs, sources.values(), [upstream(out, i) for i, out in enumerate(outputs)])
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    return results | {f"gradient of {name}": grad for name, grad in zip(sources, grads, strict=True)}


def assert_close(actual, exact, dtype=None, ulps=2, floor=0.0, name="result"):
    """Element by element, within `ulps` of `dtype` at the element's size plus the tensor's typical size.

    The second term, or `floor` if that is larger, allows for sums whose terms cancel. FP32 results get eight times
    as many ulps, since they are summed at their own precision.
    """
    dtype = dtype or actual.dtype
    assert actual.shape == exact.shape, name
    if exact.numel() == 0:
        return
    exact, limits = exact.detach().double(), torch.finfo(dtype)
    unit = limits.eps * ulps * (8 if dtype == torch.float32 else 1)
    typical = exact.square().mean().sqrt().clamp(min=floor)
    allowed = unit * (exact.abs() + typical) + limits.smallest_normal * limits.eps
    wrong = ~((actual.detach().double() - exact).abs() <= allowed)
    if wrong.any():
        where = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(wrong.sum())} of {wrong.numel()} elements are off; at {where} {actual[where].item()}"
            f" should be {exact[where].item()} within {allowed[where].item():.3g}"
        )


def assert_matches(function, oracle, inputs, **tolerance):
    """Outputs and gradients agree with the oracle's in FP64. Returns them."""
    actual, exact = evaluate(function, inputs), evaluate(oracle, inputs, torch.float64)
    narrowest = max((x.dtype for x in inputs.values() if is_float(x)), key=lambda dtype: torch.finfo(dtype).eps)
    assert actual.keys() == exact.keys()
    for name in exact:
        assert_close(actual[name], exact[name], narrowest, name=name, **tolerance)
    return actual


def assert_equal(actual, expected, name="result"):
    """The same dtype, shape and bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    assert torch.equal(actual.detach().view(bits).cpu(), expected.detach().view(bits).cpu()), name


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def relative_error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()
