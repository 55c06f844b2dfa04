"""A test vector: inputs `in_*`, options `opt_*`, results `out_*`, upstream `dout_*` and gradients `grad_*`."""

import numpy as np
import torch

from warpsmith.selftest.compare import assert_equal

# NumPy has neither type, so the files hold their bits.
STORED_AS_BITS = {torch.uint16: torch.bfloat16, torch.uint8: torch.float8_e4m3fn}
# The stored results are this near to FP64, as a share of their largest magnitude. Ours may be as far the other way.
STORED_ERROR = {torch.float32: 5e-7, torch.bfloat16: 4e-3}


class Vector:
    """Keeps track of the keys that have not been read, so that none is ignored."""

    def __init__(self, path, device):
        with np.load(path) as arrays:
            self.arrays = dict(arrays)
        self.device = device
        self.unread = set(self.arrays)
        self.leaves = {}

    def __contains__(self, key):
        return key in self.arrays

    def __getitem__(self, key):
        self.unread.discard(key)
        tensor = torch.from_numpy(self.arrays[key].copy())
        return tensor.view(STORED_AS_BITS.get(tensor.dtype, tensor.dtype)).to(self.device)

    def option(self, name):
        return self[f"opt_{name}"].item()

    def input(self, name):
        """None if the file lacks it. It requires grad if the file has its gradient."""
        if f"in_{name}" not in self:
            return None
        tensor = self[f"in_{name}"]
        if f"grad_{name}" in self:
            self.leaves[name] = tensor.requires_grad_()
        return tensor

    def expect_equal(self, **results):
        for name, actual in results.items():
            assert_equal(actual, self[f"out_{name}"], name)

    def expect_close(self, key, actual):
        stored = self[key]
        allowed = 2 * STORED_ERROR[stored.dtype] * stored.abs().max().item()
        torch.testing.assert_close(actual, stored, rtol=0, atol=allowed, msg=lambda text: f"{key}: {text}")

    def expect_gradients(self, name, result):
        """Of the inputs that have one in the file, through the result called `name`."""
        if self.leaves:
            result.backward(self[f"dout_{name}"])
        for leaf_name, leaf in self.leaves.items():
            self.expect_close(f"grad_{leaf_name}", leaf.grad)
