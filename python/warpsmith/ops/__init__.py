"""The ops: allocation, autograd and `torch.library` around the compiled functions."""
