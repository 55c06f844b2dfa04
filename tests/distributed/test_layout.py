import pytest
import torch.distributed as dist

from warpsmith.distributed import Layout


def _ranks(mesh, axis):
    return dist.get_process_group_ranks(mesh.get_group(axis))


@pytest.mark.ranks(4)
def test_neighbours_share_the_last_axis():
    rank = dist.get_rank()
    neighbours, others = [rank & 2, (rank & 2) + 1], [rank & 1, (rank & 1) + 2]
    layout = Layout("cpu", tensor=2)
    assert (layout.shard, layout.data_ranks, layout.data_rank) == (2, 2, rank // 2)
    assert (_ranks(layout.dense_mesh, "tensor"), _ranks(layout.dense_mesh, "shard")) == (neighbours, others)
    layout = Layout("cpu", expert=2)
    assert (layout.shard, layout.data_ranks, layout.data_rank) == (4, 4, rank)
    assert (_ranks(layout.expert_mesh, "expert"), _ranks(layout.expert_mesh, "shard")) == (neighbours, others)


@pytest.mark.ranks(4)
def test_sizes_that_do_not_fit_the_job_are_refused():
    for sizes, reason in (
        ({"tensor": 3}, "replicate x tensor is 3, expected a divisor of the 4 ranks"),
        ({"shard": 2}, "replicate x shard x tensor is 2, expected the 4 ranks"),
        ({"replicate": 2, "expert": 4}, "expert is 4, expected a divisor of shard, which is 2"),
        ({"expert": 2, "tensor": 2}, "expected one to be 1"),
        ({"expert": 0}, "expert is 0, expected a whole number"),
        ({"shard": 4.0}, "shard is 4.0, expected a whole number"),
    ):
        with pytest.raises(ValueError, match=reason):
            Layout("cpu", **sizes)


def test_a_layout_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Layout("cpu")
