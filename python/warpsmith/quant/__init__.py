"""Block-scaled low-precision formats: casting to them and back, and saving them."""

from warpsmith.quant.cast import Swiglu, compute_amax, compute_amax_both, compute_scales, quantize, quantize_both
from warpsmith.quant.files import FileFormatError, load, save
from warpsmith.quant.format import PRESETS, QuantFormat
from warpsmith.quant.glu_gradients import GluGradients, fuses_glu_backward, glu_backward
from warpsmith.quant.groups import quantize_groups
from warpsmith.quant.stochastic import philox, round_stochastically
from warpsmith.quant.swiglu_gradients import SwigluGradients, swiglu_backward
from warpsmith.quant.tensor import QuantizedTensor, QuantizedTranspose

__all__ = [
    "PRESETS",
    "FileFormatError",
    "GluGradients",
    "QuantFormat",
    "QuantizedTensor",
    "QuantizedTranspose",
    "Swiglu",
    "SwigluGradients",
    "compute_amax",
    "compute_amax_both",
    "compute_scales",
    "fuses_glu_backward",
    "glu_backward",
    "load",
    "philox",
    "quantize",
    "quantize_both",
    "quantize_groups",
    "round_stochastically",
    "save",
    "swiglu_backward",
]
