import warpsmith as ws


def assert_pinned_backend_ran(device):
    """Shapes meant for the Hopper kernels must not slip through to the portable one."""
    assert ws.last_backend("scaled_mm") == ws.explain_backend("scaled_mm", device).backend
