"""Products of quantized operands, dense or grouped, and the steps that can be fused behind them."""

from warpsmith.scaled.products import GluGradients, GluOutput, glu, glu_backward, glu_quantize, matmul, scatter

__all__ = ["GluGradients", "GluOutput", "glu", "glu_backward", "glu_quantize", "matmul", "scatter"]
