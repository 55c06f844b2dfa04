"""The hyper-connection ops with `main_grad` and plug-ins, and their errors."""

import re

import pytest
import torch

import warpsmith as ws
from warpsmith import mhc
from warpsmith.selftest.compare import assert_equal, evaluate, leaves, upstream_for
from warpsmith.selftest.oracles.mhc import PARAMETERS, case, layers, one_by_one


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_each_parameter_decides_for_itself_about_main_grad(compiled, device):
    """A 16-bit parameter's gradient reaches its main_grad without being rounded, on top of what is there."""
    made = case("round", 9, 4, 24, torch.bfloat16, device)
    inputs = {name: x.bfloat16() if name in ("fn", "base") else x for name, x in made.inputs.items()}
    expected = evaluate(made.ours, {name: x.float() if name in PARAMETERS else x for name, x in inputs.items()})
    torch.compiler.reset()
    function = torch.compile(made.ours, fullgraph=True, backend="aot_eager") if compiled else made.ours
    for collecting in (PARAMETERS[:2], PARAMETERS[2:]):
        sources = leaves(inputs)
        for name in collecting:
            sources[name].main_grad = torch.ones_like(sources[name], dtype=torch.float32)
        outputs = function(**sources)
        torch.autograd.backward(outputs, [upstream_for(output, index) for index, output in enumerate(outputs)])
        for name in PARAMETERS:
            source, gradient = sources[name], expected[f"gradient of {name}"]
            if name in collecting:
                assert source.grad is None or (compiled and not source.grad.any())
                assert_equal(source.main_grad, 1 + gradient, name)
            else:
                assert_equal(source.grad, gradient.to(source.dtype), name)


def test_a_plugin_gets_the_lists_of_a_recompute():
    def recompute(residual, pres, layer_outputs, posts, combs, layer_inputs, residuals):
        torch._foreach_copy_(layer_inputs + residuals, one_by_one(residual, pres, layer_outputs, posts, combs))

    arguments = layers(2, 1, 3, 4, 8, torch.bfloat16, "cpu")
    ws.plugins.register("lists", "mhc_recompute", {"mhc_recompute": recompute}, device="cpu")
    try:
        torch.testing.assert_close(
            mhc.recompute(*arguments, backend="lists"), mhc.recompute(*arguments, backend="cpu")
        )
        mhc.recompute(*arguments, backend="lists")
        assert ws.last_backend("mhc_recompute") == "lists"
    finally:
        ws.plugins.unregister("lists")


R, X, P, C = torch.ones(2, 3, 4, 8), torch.ones(2, 3, 8), torch.ones(2, 3, 4), torch.ones(2, 3, 4, 4)
FN, SCALE, BASE = torch.ones(24, 32), torch.ones(3), torch.ones(24)
WRONG_BUFFER = torch.ones(24, requires_grad=True)
WRONG_BUFFER.main_grad = torch.ones(23)
BAD_VALUES = {
    "mhc_expand: streams is 9, expected 1 to 8": lambda: mhc.expand(X, 9),
    "mhc_expand: residual has width 0, expected 1 or more": lambda: mhc.expand(X[..., :0], 2),
    "mhc_apply: residual has shape [8], expected [..., streams, width]": lambda: mhc.apply(X[0, 0], P),
    "mhc_apply: residual has 24 streams, expected 1 to 8": lambda: mhc.apply(FN, BASE),
    "mhc_apply: pre has shape [3, 2, 4], expected [2, 3, 4]": lambda: mhc.apply(R, P.transpose(0, 1)),
    "mhc_post: layer_output has shape [2, 3, 4], expected [2, 3, 8]": lambda: mhc.post(P, R, P, C),
    "mhc_post: comb has shape [2, 3, 4], expected [2, 3, 4, 4]": lambda: mhc.post(X, R, P, P),
    "mhc_pre: fn has shape [4, 32], expected [24, 32]": lambda: mhc.pre(R, FN[:4], SCALE, BASE),
    "mhc_pre: fn has shape [24, 32], expected [4, 32]": lambda: mhc.head(R, FN, SCALE, BASE),
    "mhc_pre: scale has shape [1], expected [3]": lambda: mhc.pre(R, FN, SCALE[:1], BASE),
    "mhc_pre: norm_weight has shape [24], expected [32]": lambda: mhc.pre(R, FN, SCALE, BASE, norm_weight=BASE),
    "mhc_pre: repeat is 0, expected 1 to": lambda: mhc.pre(R, FN, SCALE, BASE, repeat=0),
    "mhc_pre: post_mult is nan, expected a finite": lambda: mhc.pre(R, FN, SCALE, BASE, post_mult=torch.nan),
    "base.main_grad has shape [23], expected [24]": lambda: mhc.pre(R, FN, SCALE, WRONG_BUFFER),
    "mhc_project: rms_eps is -1, expected a finite number from 0 up": lambda: mhc.project(R, FN, rms_eps=-1.0),
    "mhc_split: mixes has 32 columns, expected streams * (streams + 2)": lambda: mhc.split(FN, SCALE, BASE),
    "mhc_split: base has shape [24], expected [8]": lambda: mhc.split(X, SCALE, BASE),
    "mhc_sinkhorn: logits has shape [2, 3, 4, 8], expected [2, 3, 4, 4]": lambda: mhc.sinkhorn(R),
    "mhc_recompute: pres is empty, expected at least one layer": lambda: mhc.recompute(R, [], [], [], []),
    "mhc_recompute: layer_outputs has 1 entries, expected 3 or 2": lambda: mhc.recompute(R, [P] * 3, [X], [P], [C]),
    "mhc_recompute: combs has 0 entries, expected 1": lambda: mhc.recompute(R, [P], [X], [P], []),
    "mhc_recompute: posts[0] has shape [2, 3, 8], expected [2, 3, 4]": lambda: mhc.recompute(R, [P], [X], [X], [C]),
}
BAD_TYPES = {
    "mhc_pre: residual has dtype float64, expected float32 or": lambda: mhc.pre(R.double(), FN, SCALE, BASE),
    "mhc_recompute: pres[1] has dtype int32, expected": lambda: mhc.recompute(R, [P, P.int()], [X], [P], [C]),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=re.escape(message)):
        (BAD_VALUES | BAD_TYPES)[message]()
