"""How each kind of routing vector is run and checked."""

import torch

from warpsmith import routing

SCORINGS = ("sigmoid", "sqrtsoftplus", "softmax")


def topk_gate(vector):
    vector.expect_equal(topk_idx=routing.topk_gate(vector.input("scores"), vector.option("num_topk")))


def group_topk(vector):
    k, summed = vector.option("num_topk_groups"), vector.option("num_topk_sum")
    vector.expect_equal(group_idx=routing.group_topk(vector.input("scores"), k, summed=summed))


def _run_gate(vector, **options):
    return routing.gate(
        vector.input("logits"),
        vector.option("num_topk"),
        scoring=SCORINGS[vector.option("scoring")],
        bias=vector.input("bias"),
        groups=vector.option("num_groups"),
        top_groups=vector.option("num_topk_groups"),
        scale=vector.option("routed_scaling_factor"),
        **options,
    )


def _expect_routes(vector, ids, weights):
    vector.expect_equal(topk_idx=ids)
    vector.expect_close("out_topk_weights", weights)
    vector.expect_gradients("topk_weights", weights)


def gate(vector):
    ranks = (vector.option(name) for name in ("ep_rank", "num_ep_ranks", "tp_rank", "num_tp_ranks"))
    fixed_ids = vector.input("unmapped_topk_idx")
    logical_ids = torch.full_like(vector["out_unmapped_topk_idx"], -2) if fixed_ids is None else fixed_ids
    routes = _run_gate(
        vector,
        mask=vector.input("mask"),
        fixed_ids=fixed_ids,
        fixed_mask=vector.input("fix_routing_mask"),
        shared_experts=vector.option("num_shared_experts"),
        placement=routing.Placement(*ranks, vector.input("to_physical_map"), vector.input("logical_count")),
        logical_ids_out=logical_ids,
    )
    _expect_routes(vector, *routes)
    vector.expect_equal(unmapped_topk_idx=logical_ids)


def router(vector):
    ids, weights = _run_gate(vector, normalize=bool(vector.option("normalize")))
    ascending, order = ids.sort()
    _expect_routes(vector, ascending, weights.gather(1, order))


def mapping(vector):
    ids, experts = vector.input("topk_idx"), vector.option("num_experts")
    rows = len(vector["out_pos_to_expert"])
    result = routing.expert_mapping(ids, experts, alignment=vector.option("alignment"), rows=rows)
    vector.expect_equal(**result._asdict(), count=routing.group_count(ids, experts))


def _expand_tables(vector):
    return vector.input("token_topk_to_pos"), vector.input("pos_to_expert")


def expand(vector):
    rows = routing.expand(vector.input("x"), *_expand_tables(vector))
    vector.expect_equal(x=rows)
    vector.expect_gradients("x", rows)


def expand_with_scales(vector):
    rows, scales = routing.expand_with_scales(
        vector.input("x"),
        vector.input("sf"),
        *_expand_tables(vector),
        block_size=vector.option("num_per_channels"),
        column_major=bool(vector.option("col_major_sf")),
    )
    vector.expect_equal(x=rows, sf=scales, sf_strides=torch.tensor(scales.stride()))


def reduce(vector):
    y = routing.reduce(
        *(vector.input(name) for name in ("x", "token_topk_to_pos", "topk_weights")),
        row_scales=vector.input("x_sf"),
        scale=vector.input("sf"),
        out_dtype=torch.float8_e4m3fn if vector.option("e4m3_output") else None,
    )
    vector.expect_equal(y=y)
    vector.expect_gradients("y", y)


def count(vector):
    ids, experts = vector.input("topk_idx"), vector.option("num_experts")
    vector.expect_equal(count=routing.group_count(ids, experts))
    vector.expect_close("out_fi", routing.aux_fi(ids, experts, vector.option("num_aux_topk")))


def normalize_weight(vector):
    vector.expect_equal(**routing.normalize_weight(vector.input("topk_weights"))._asdict())


def tp_mask(vector):
    ep_size, tp_rank, tp_size = (vector.option(name) for name in ("num_ep_ranks", "tp_rank", "num_tp_ranks"))
    ids, experts = vector.input("indices"), vector.option("n")
    vector.expect_equal(indices=routing.mask_by_tp(ids, experts, ep_size=ep_size, tp_rank=tp_rank, tp_size=tp_size))


def unique_groups(vector):
    ids = vector.input("group_indices")
    assert ids.max() < vector.option("num_groups")
    routing.unique_groups(ids, inplace=True)
    vector.expect_equal(group_indices=ids)


CHECKS = {
    "topk_gate_": topk_gate,
    "group_topk_": group_topk,
    "gate_": gate,
    "router_": router,
    "mapping_": mapping,
    "expand_": expand,
    "expand_sf_": expand_with_scales,
    "reduce_": reduce,
    "count_": count,
    "normalize_weight": normalize_weight,
    "tp_mask_": tp_mask,
    "unique_groups_": unique_groups,
}
