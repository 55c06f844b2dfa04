"""How each kind of hyper-connection vector is run and checked. The files give pre and post a last axis of 1."""

import torch

from support.vectors import STORED_ERROR
from warpsmith import mhc


def _expect(vector, **results):
    for name, result in results.items():
        vector.expect_close(f"out_{name}", result)
    torch.autograd.backward(list(results.values()), [vector[f"dout_{name}"] for name in results])
    for name, leaf in vector.leaves.items():
        if name == "scale":
            # Its terms cancel, and the stored sum is itself up to 2e-6 from FP64, as a share of the largest.
            stored = vector["grad_scale"]
            allowed = (2e-6 + STORED_ERROR[torch.float32]) * stored.abs().max().item()
            torch.testing.assert_close(leaf.grad, stored, rtol=0, atol=allowed)
        else:
            vector.expect_close(f"grad_{name}", leaf.grad)


def _inputs(vector, *names):
    return [vector.input(name) for name in names]


def _options(vector, *names):
    return {name: vector.option(name) for name in names}


def _norm(vector):
    return {"norm_weight": vector.input("norm_weight"), "rms_eps": vector.option("norm_eps")}


def expand(vector):
    y = mhc.expand(vector.input("x"), vector.option("mult"))
    vector.expect_equal(y=y)
    _expect(vector, y=y)


def norm_fn(vector):
    _expect(vector, mixes=mhc.project(*_inputs(vector, "residual", "fn"), **_norm(vector)))


def split_mixes(vector):
    pre, post, comb = mhc.split(
        *_inputs(vector, "mixes", "scale", "base"), **_options(vector, "post_mult", "pre_eps")
    )
    assert pre.shape[-1] == vector.option("mult")
    _expect(vector, pre=pre[..., None], post=post[..., None], comb=comb)


def head_mix(vector):
    _expect(vector, pre=mhc.head_mix(*_inputs(vector, "mixes", "scale", "base"), **_options(vector, "pre_eps")))


def sinkhorn(vector):
    _expect(vector, comb=mhc.sinkhorn(vector.input("comb"), **_options(vector, "repeat", "eps")))


def apply_mix(vector):
    _expect(vector, layer_input=mhc.apply(vector.input("residual"), vector.input("pre")[..., 0]))


def post(vector):
    x, residual, weights, comb = _inputs(vector, "x", "residual", "post", "comb")
    _expect(vector, residual=mhc.post(x, residual, weights[..., 0], comb))


def pre(vector):
    options = _norm(vector) | _options(vector, "pre_eps", "sinkhorn_eps", "post_mult", "repeat")
    step = mhc.pre(*_inputs(vector, "residual", "fn", "scale", "base"), **options)
    _expect(vector, layer_input=step.layer_input, post=step.post[..., None], comb=step.comb)


def head(vector):
    options = _norm(vector) | _options(vector, "pre_eps")
    _expect(vector, layer_input=mhc.head(*_inputs(vector, "residual", "fn", "scale", "base"), **options))


def recompute(vector):
    residual, pres, outputs, posts, combs = _inputs(vector, "residual", "pre", "layer_output", "post", "comb")
    layer_inputs, residuals = mhc.recompute(residual, *map(list, (pres[..., 0], outputs, posts[..., 0], combs)))
    vector.expect_close("out_layer_input", torch.stack(layer_inputs))
    vector.expect_close("out_residual", torch.stack(residuals))


CHECKS = {
    f"mhc_{check.__name__}": check
    for check in (expand, norm_fn, split_mixes, head_mix, sinkhorn, apply_mix, post, pre, head, recompute)
}
