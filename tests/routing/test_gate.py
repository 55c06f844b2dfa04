"""topk_gate, group_topk and the gate."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from warpsmith import routing
from warpsmith.reference.routing import (
    exact_choice,
    exact_group_topk,
    exact_topk,
    exact_tp_mask,
    exact_weights,
    random_ids,
    replicas,
    special_scores,
    spread_logits,
)
from warpsmith.selftest.compare import assert_close, assert_equal, assert_identical, assert_matches, evaluate
from warpsmith.selftest.layouts import LAYOUTS

SCORINGS = ["softmax", "sigmoid", "sqrtsoftplus"]
# Teams of 8 and of 16 lanes, and a whole warp with its tables in shared memory and in the workspace.
SIZES = [(1, 1), (8, 2), (128, 8), (129, 40), (256, 6), (257, 257), (1100, 33), (2003, 70)]


def check_weights(logits, ids, weighting, **options):
    """The weights and their gradient, given that the gate chooses `ids`."""
    k = ids.shape[1]
    assert_matches(
        lambda logits: routing.gate(logits, k, **weighting, **options).weights[:, :k],
        lambda logits: exact_weights(logits, ids, **weighting),
        {"logits": logits},
        floor=0.05,
    )


def check_gate(logits, k, scoring="softmax", normalize=True, scale=1.0, **choice):
    ids = exact_choice(logits, k, scoring, **choice)
    assert_equal(routing.gate(logits, k, scoring=scoring, **choice).ids, ids)
    check_weights(logits, ids, {"scoring": scoring, "normalize": normalize, "scale": scale}, **choice)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("experts", "k"), SIZES)
def test_topk_is_a_stable_sort(device, dtype, experts, k, fenced_ids):
    scores = spread_logits(9, experts, device, dtype)
    assert_equal(ws.topk_gate(scores, k), exact_topk(scores, k))


@pytest.mark.parametrize(("experts", "k"), SIZES)
def test_infinities_nan_and_zeros_give_distinct_ids(device, experts, k):
    scores = special_scores((12, experts), device)
    scores[0], scores[1] = -math.inf, math.nan
    assert_equal(ws.topk_gate(scores, k), exact_topk(scores, k))
    assert_equal(routing.gate(scores, k).ids, exact_topk(scores, k))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_equal_logits_go_to_the_lower_index(device, scoring):
    for value in range(-127, 128):
        logits, first = torch.full((3, 13), value / 32), torch.arange(12).expand(3, 12)
        assert_equal(exact_choice(logits, 12, scoring), first)
        assert_equal(routing.gate(logits.to(device), 12, scoring=scoring).ids.cpu(), first)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_grouped_gate_gives_distinct_ids_whatever_the_scores(device, scoring):
    logits, bias = special_scores((200, 48), device), special_scores((48,), device)
    logits[0] = -math.inf
    for given_bias in (None, bias, torch.full_like(bias, -math.inf)):
        ids = routing.gate(logits, 12, scoring=scoring, bias=given_bias, groups=8, top_groups=2).ids
        by_group = ids.sort().values.view(200, 2, 6)
        assert torch.equal(by_group % 6, torch.arange(6, device=device).expand(200, 2, 6))
        assert torch.equal(by_group // 6, by_group[..., :1].expand(200, 2, 6) // 6)
        assert ((ids >= 0) & (ids < 48)).all()


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_nan_logit_shows_in_the_weights(device, scoring):
    logits = spread_logits(2, 16, device)
    logits[1, 11] = math.nan
    assert routing.gate(logits, 2, scoring=scoring).weights.isnan().any(1).tolist() == [False, True]


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("groups", "size", "summed", "k"), [(8, 32, 2, 4), (12, 6, 1, 2), (40, 7, 5, 40), (300, 9, 2, 35), (1, 3, 3, 1)]
)
def test_group_topk(device, groups, size, summed, k, fenced_ids):
    scores = spread_logits(11, groups * size, device).round().view(11, groups, size)
    scores[0], scores[1, :, 0] = -math.inf, math.nan
    assert_equal(routing.group_topk(scores, k, summed=summed), exact_group_topk(scores, k, summed))


@pytest.mark.sanitizer
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("experts", "k"), SIZES)
def test_any_number_of_experts_and_slots(device, scoring, experts, k, fenced):
    check_gate(spread_logits(7, experts, device), k, scoring)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_weighting_with_a_bias(device, dtype, scoring, normalize, fenced):
    bias = (torch.randn(72, device=device) / 4).to(dtype)
    check_gate(spread_logits(19, 72, device, dtype), 6, scoring, normalize, 2.5, bias=bias)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups"), [(256, 8, 4), (128, 8, 5), (35, 35, 9), (32, 8, 8), (1800, 40, 3)]
)
def test_groups(device, experts, groups, top_groups, fenced):
    bias = torch.randn(experts, device=device) - 3
    check_gate(spread_logits(13, experts, device), 8, "sigmoid", bias=bias, groups=groups, top_groups=top_groups)


@given(st.integers(0, 70), st.integers(1, 40), st.integers(1, 12), st.booleans(), st.data())
def test_drawn_shapes(device, tokens, groups, size, normalize, data):
    top_groups = data.draw(st.integers(1, groups))
    k = data.draw(st.integers(1, top_groups * size))
    check_gate(
        spread_logits(tokens, groups * size, device), k, normalize=normalize, groups=groups, top_groups=top_groups
    )


@pytest.mark.parametrize("sm_count", [1, 7, 114])
def test_any_sm_count(gpu, sm_count, monkeypatch, fenced):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    check_gate(spread_logits(1001, 1600, gpu), 5, groups=4, top_groups=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits(device, layout):
    def run(arrange):
        options = {"bias": arrange(bias), "fixed_ids": arrange(fixed), "fixed_mask": rows}
        return evaluate(
            lambda logits: routing.gate(logits, 4, **options).weights,
            {"logits": arrange(logits)},
            upstream=lambda *_: arrange(upstream),
        )

    logits, bias = torch.randn(21, 150, device=device).bfloat16(), torch.randn(150, device=device)
    fixed, rows = random_ids(21, 4, 150, device), torch.rand(21, device=device) < 0.5
    upstream = torch.randn(21, 4, device=device)
    assert_identical(run(layout), run(torch.clone))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_are_rounded_once(device, weight_dtype, fenced):
    inputs = {"logits": spread_logits(9, 64, device)}
    narrow = evaluate(lambda logits: routing.gate(logits, 8, weight_dtype=weight_dtype).weights, inputs)
    wide = evaluate(lambda logits: routing.gate(logits, 8).weights, inputs)
    assert_identical(narrow, wide | {"output 0": wide["output 0"].to(weight_dtype)})


@pytest.mark.parametrize("scoring", SCORINGS)
def test_masked_rows_are_not_looked_at(device, scoring, fenced):
    logits, mask = spread_logits(10, 32, device), torch.arange(10, device=device) % 3 > 0
    logits[~mask] = math.nan
    logical = torch.zeros(10, 9, dtype=torch.int64, device=device)[:, :4]
    ids, weights = routing.gate(
        logits.requires_grad_(), 4, scoring=scoring, mask=mask, shared_experts=2, logical_ids_out=logical
    )
    weights.square().sum().backward()
    assert (ids[~mask] == -1).all()
    assert not weights[~mask].any()
    assert not logits.grad[~mask].any()
    assert_equal(ids[mask, :4], exact_choice(logits[mask], 4, scoring))
    assert_equal(logical, ids[:, :4])


@pytest.mark.sanitizer
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_fixed_ids_may_repeat_or_be_dead(device, scoring, normalize, fenced):
    logits, rows = spread_logits(40, 7, device), torch.arange(40, device=device) % 4 > 0
    fixed = random_ids(40, 5, 7, device, dead=0.3)
    fixed[1] = -1
    live = fixed.where((fixed >= 0) & (fixed < 7), -1)
    assert_equal(routing.gate(logits, 5, fixed_ids=fixed).ids, live)
    ids = live.where(rows[:, None], exact_choice(logits, 5, scoring))
    check_weights(logits, ids, {"scoring": scoring, "normalize": normalize}, fixed_ids=fixed, fixed_mask=rows)


def test_tiny_scores_are_divided_by_their_sum_plus_the_floor(device):
    logits = torch.full((1, 2), -47.0, device=device)
    weights = routing.gate(logits, 2, scoring="sigmoid").weights
    assert weights[0].tolist() == pytest.approx([0.218, 0.218], abs=1e-3)
    check_gate(logits, 2, "sigmoid")


def test_softmax_at_the_floor_has_the_gradient_of_its_formula(device):
    logits, fixed = torch.tensor([[0.0, -46, -47, 0.5]], device=device), torch.tensor([[1, 2]], device=device)
    check_weights(logits, fixed, {}, fixed_ids=fixed)


@pytest.mark.parametrize("k", [1, 3])
def test_sqrtsoftplus_has_no_gradient_where_it_underflows(device, k):
    logits = torch.tensor([[25.0, -120, 1]], device=device, requires_grad=True)
    routing.gate(logits, k, scoring="sqrtsoftplus", normalize=False).weights.sum().backward()
    assert logits.grad[0, :2].tolist() == pytest.approx([0.1, 0.0], abs=1e-7)


@pytest.mark.parametrize(("tokens", "tp_size"), [(33, 2), (100_000, 1)])
def test_replicas_shared_experts_and_sharding(device, tokens, tp_size, fenced_ids):
    """23333 times the token's number overflows 32 bits from token 92,037."""
    logits, (table, counts) = spread_logits(tokens, 6, device), replicas(8, 12, device)
    options = {"shared_experts": 2, "placement": routing.Placement(3, 4, tp_size - 1, tp_size, table, counts)}
    logical = torch.zeros(tokens, 2, dtype=torch.int64, device=device)
    ids, weights = routing.gate(logits, 2, scale=1.5, logical_ids_out=logical, **options)

    assert_equal(logical, exact_choice(logits, 2))
    with_shared = torch.cat([logical, torch.tensor([6, 7], device=device).expand(tokens, 2)], 1)
    turn = (3 + 23333 * torch.arange(tokens, device=device)[:, None]) % counts[with_shared]
    assert_equal(ids, exact_tp_mask(table[with_shared, turn].long(), 12, 4, tp_size - 1, tp_size))
    assert (weights[:, 2:] == 1).all()
    assert_close(weights[:, :2], exact_weights(logits.double(), logical, scale=1.5))
    check_weights(logits[:33], logical[:33], {"scale": 1.5}, **options)


@pytest.mark.parametrize(
    ("count", "entry", "message"),
    [
        (0, 0, r"logical_count\[2\] is 0, expected 1 to 7"),
        (8, 0, r"logical_count\[2\] is 8, expected 1 to 7"),
        (1, 12, r"to_physical_map\[2, 0\] is 12, expected 0 to 11"),
    ],
)
def test_a_bad_replica_raises_or_gives_nan(device, count, entry, message, monkeypatch):
    table, counts = replicas(6, 12, device)
    counts[2], table[2, 0] = count, entry
    logits, placement = torch.eye(6, device=device), routing.Placement(to_physical_map=table, logical_count=counts)
    if device.type == "cuda":
        ids, weights = routing.gate(logits, 1, placement=placement)
        assert weights.isnan().flatten().tolist() == (ids == -1).flatten().tolist() == [e == 2 for e in range(6)]
        monkeypatch.setenv("WARPSMITH_DEBUG", "1")
    with pytest.raises(ValueError, match=message):
        routing.gate(logits, 1, placement=placement)


@pytest.mark.parametrize("experts", [4, 64, 300])
@pytest.mark.parametrize("lead", [5, 10, 20])
@pytest.mark.parametrize(("scoring", "normalize"), [("softmax", True), ("softmax", False), ("sigmoid", True)])
def test_a_confident_token_keeps_its_gradient(device, scoring, normalize, lead, experts):
    logits = torch.randn(50, experts, device=device) - lead - 6
    logits[:, 1] = 0
    upstream = torch.tensor([1.0, -0.5], device=device).expand(50, 2)
    ids, weights = routing.gate(logits.requires_grad_(), 2, scoring=scoring, normalize=normalize)
    wide = logits.detach().double().requires_grad_()
    scores = (wide.softmax(1) if scoring == "softmax" else wide.sigmoid()).gather(1, ids)
    (scores / scores.sum(1, keepdim=True) if normalize else scores).backward(upstream.double())
    weights.backward(upstream)
    torch.testing.assert_close(logits.grad[:, 1].double(), wide.grad[:, 1], rtol=1e-3, atol=0)
