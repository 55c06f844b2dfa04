"""What is derived from an entry's parameters, and from a function's annotations."""

import torch
from torch import compiler

import warpsmith as ws
from warpsmith._core.operator import fingerprint
from warpsmith._core.records import Signature
from warpsmith.ops.matmul import Groups, Stack


def test_an_entry_gives_its_operator_s_schema():
    assert str(torch.ops.warpsmith.kl_div_backward.default._schema) == (
        "warpsmith::kl_div_backward(Tensor grad_loss, Tensor log_q, Tensor target, bool needs_log_q,"
        " bool needs_target, str reduction, bool log_target, float eps, str backend) -> (Tensor?, Tensor?)"
    )


def test_records_cross_as_their_fields():
    def function(b: Stack, groups: Groups, glu: ws.Glu, format: ws.QuantFormat | None):
        return b, groups, glu, format

    signature, cast = Signature(function), ws.quantize(torch.ones(2, 32), "mxfp8")
    assert list(signature.types.values())[:3] == ["str", "SymInt", "SymInt"]
    for format in (None, cast.format):
        given = Groups(torch.ones(1), 4, True), ws.Glu(limit=7.0), format
        b, *others = signature.taking_apart(signature.rebuilding(function))(Stack(cast, 2, True), *given)
        assert others == list(given)
        assert (type(b), b[1:], vars(b.values)) == (Stack, (2, True), vars(cast))


def test_only_what_the_backward_pass_names_is_saved():
    x, residual, weight = (torch.randn(3, requires_grad=True) for _ in range(3))
    y, total = ws.add_rms_norm(x, residual, weight)
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [total.data_ptr(), weight.data_ptr()]


def test_the_compiler_s_cache_is_keyed_by_the_schemas():
    assert str(fingerprint()) in compiler.config.cache_key_tag
