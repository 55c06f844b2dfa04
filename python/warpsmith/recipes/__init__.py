"""Layers whose matmuls take quantized operands, in the forward pass and for both gradients."""
