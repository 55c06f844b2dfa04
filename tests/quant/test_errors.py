"""Bad arguments get an error that names the argument, what came and what was expected."""

import re

import pytest
import torch

import warpsmith as ws
from warpsmith import QuantFormat, quant, quantize
from warpsmith.quant import Swiglu, quantize_both, swiglu_backward
from warpsmith.selftest.oracles.quant import preset

X, ROWS, ONE = torch.ones(4, 64), torch.zeros(4, dtype=torch.int32), torch.ones(1)
FP8, NVFP4 = quantize(X, "fp8"), quantize(X, "nvfp4")
HADAMARD, LOSSLESS = preset("nvfp4").columnwise(hadamard=True), QuantFormat(rule="lossless")
COUNTS = torch.zeros(3, dtype=torch.int64)
from_parts = ws.QuantizedTensor.from_parts

BAD_FORMATS = {
    "element is 'E4M3', expected one of: e4m3, e5m2, e2m1, e5m6": lambda: QuantFormat("E4M3"),
    "block is 128, expected two sides": lambda: QuantFormat(block=128),
    "block is (1, 0), expected two sides": lambda: QuantFormat(block=(1, 0)),
    "block is 1 x 48, expected sides of 1, 16, 32, 64, 128 or whole": lambda: QuantFormat(block=(1, 48)),
    "block is 1 x 1, expected more than one element": lambda: QuantFormat(block=(1, 1)),
    "block is whole x 1, expected 1 x whole, or whole x 1 with": lambda: QuantFormat(block=("whole", 1)),
    "block is 128 x 128, expected 1 x G or G x 1 with square": lambda: preset("fp8_128x128", square=True),
    "block is 1 x 32, expected 1 x 16": lambda: preset("nvfp4", block=(1, 32)),
    "block is 1 x 16, expected 16 x 1 with hadamard": lambda: preset("nvfp4", hadamard=True),
    "element is e2m1, expected e4m3 or e5m2 for the mx rule": lambda: preset("mxfp8", element="e2m1"),
    "scale_type is float32, expected e8m0 for the packed layout": lambda: preset("fp8", layout="packed"),
    "scale_type is e8m0, expected float32 for the amax rule": lambda: preset("mxfp8", rule="amax"),
    "rule is mx, expected nvfp4 with": lambda: preset("mxfp8", stochastic=True),
    "two of square, amax_per_row and hadamard are set": lambda: HADAMARD.replace(amax_per_row=True),
    "square is 1, expected True or False": lambda: preset("mxfp8", square=1),
    "amax_floor is 0.0, expected None or a positive float": lambda: preset("fp8", amax_floor=0.0),
    "amax_floor is nan, expected None or a positive float": lambda: preset("fp8", amax_floor=torch.nan),
    "amax_floor is 1e-37, expected a finite number of at least": lambda: preset("fp8", amax_floor=1e-37),
    "hadamard_signs is 65536, expected an int of 16 bits": lambda: HADAMARD.replace(hadamard_signs=65536),
    "columnwise: block is (16, 1), expected one that does not run down": HADAMARD.columnwise,
    "quantize: format is 'int8', expected a QuantFormat or one of: fp8, ": lambda: quantize(X, "int8"),
}
BAD_VALUES = {
    "quantize: x has shape [], expected rank 1 or more": lambda: quantize(ONE[0], "fp8"),
    "has 4 rows, expected a multiple of 16, since the Hadamard transform": lambda: quantize(X, HADAMARD),
    "one output has the nvfp4 rule, expected both or neither": lambda: quantize_both(X, "nvfp4", "fp8"),
    "has whole columns for blocks, expected plain floats": lambda: quantize_both(FP8, "e5m6"),
    "quantize: gather has shape [2, 2], expected rank 1": lambda: quantize(X, "fp8", gather=ROWS.view(2, 2)),
    "quantize: x has 63 columns, expected an even number": lambda: quantize(X[:, 1:], "fp8", swiglu=Swiglu()),
    "x is quantized, expected floats in front of a SwiGLU": lambda: quantize(FP8, "fp8", swiglu=Swiglu()),
    "quantize: limit is -1": lambda: quantize(X, "fp8", swiglu=Swiglu(-1)),
    "slots and weights": lambda: quantize(X, "fp8", swiglu=Swiglu(slots=ROWS)),
    "experts has shape [3], expected [4]": lambda: quantize(X, "fp8", swiglu=Swiglu(experts=ROWS[1:])),
    "clamp_counts came with no limit": lambda: quantize(X, "fp8", swiglu=Swiglu(clamp_counts=COUNTS)),
    "compute_scales: clamp_counts is given, expected None": lambda: quant.compute_scales(
        X, "fp8", swiglu=Swiglu(1, clamp_counts=COUNTS)
    ),
    "quantize: scales has shape [1, 4], expected [4, 1]": lambda: quantize(X, "fp8", scales=FP8.scales.T),
    "quantize: amax is None, expected the one": lambda: quantize(X, "nvfp4", scales=NVFP4.scales),
    "quantize: amax is given, expected None for the rule 'mx'": lambda: quantize(X, "mxfp8", amax=ONE),
    "amax has 64 elements, expected 1": lambda: quantize(X, "nvfp4", amax=X[0]),
    "quantize_both: amax has 1 items, expected 2": lambda: quantize_both(X, "nvfp4", amax=(ONE, None)),
    "compute_amax: the rule is 'amax', expected 'nvfp4'": lambda: quant.compute_amax(X, "fp8"),
    "random_state has shape [3], expected [2]": lambda: quantize(X, "nvfp4", random_state=COUNTS),
    "quantize: skip is given without out": lambda: quantize(X, "fp8", skip=ONE),
    "quantize: skip has 64 elements, expected 1": lambda: quantize(X, "fp8", out=FP8, skip=X[0]),
    "quantize: out has shape [4, 64], expected [3, 64]": lambda: quantize(X[1:], "fp8", out=FP8),
    "quantize: out has format fp8, expected mxfp8": lambda: quantize(X, "mxfp8", out=FP8),
    "quantize: out shares memory with x": lambda: quantize(FP8, "fp8", out=FP8, gather=ROWS),
    "a gather or a second output came with the lossless rule": lambda: quantize(
        quantize(X, "mxfp4"), LOSSLESS, gather=ROWS
    ),
    "x is not e2m1 under the ceil or floor rule": lambda: quantize(FP8, LOSSLESS),
    "swiglu_backward: grad_y has shape [4, 64], expected [4, 32]": lambda: swiglu_backward(FP8, X),
    "x has transposed data": lambda: swiglu_backward(quantize_both(X, "nvfp4")[1], X[:, :32]),
    "empty: shape is (4, -1), expected": lambda: ws.QuantizedTensor.empty((4, -1), "fp8"),
    "from_parts: scales has shape [4, 64], expected [4, 1]": lambda: from_parts(FP8.data, X, "fp8"),
    "data, as a matrix, has shape [4, 64], expected [4, 60]": lambda: from_parts(
        FP8.data, FP8.scales, "fp8", shape=(4, 60)
    ),
    "from_parts: amax is None, expected a tensor": lambda: from_parts(NVFP4.data, NVFP4.scales, "nvfp4"),
    "from_parts: amax is given, expected None": lambda: from_parts(FP8.data, FP8.scales, "fp8", amax=ONE),
    "from_parts: scales is on meta, expected cpu": lambda: from_parts(FP8.data, FP8.scales.to("meta"), "fp8"),
    "philox: state has shape [3], expected rank 2": lambda: quant.philox(COUNTS),
    "philox: draws is -1, expected 0 or more": lambda: quant.philox(COUNTS[None], -1),
    "random has shape [4], expected [64]": lambda: quant.round_stochastically(X[0], ROWS.byte()),
}
BAD_TYPES = {
    "quantize: x is of type ndarray, expected a tensor or a QuantizedTensor": lambda: quantize(X.numpy(), "fp8"),
    "quantize: x has dtype float64, expected float32 or bfloat16 or float16": lambda: quantize(X.double(), "fp8"),
    "quantize: format is of type dtype, expected a preset's name": lambda: quantize(X, torch.float8_e4m3fn),
    "quantize: gather is of type list, expected a tensor or None": lambda: quantize(X, "fp8", gather=[0]),
    "quantize: gather has dtype int64, expected int32": lambda: quantize(X, "fp8", gather=COUNTS),
    "quantize: swiglu is of type bool, expected a ws.quant.Swiglu": lambda: quantize(X, "fp8", swiglu=True),
    "quantize: limit is of type str, expected a number": lambda: quantize(X, "fp8", swiglu=Swiglu("7")),
    "quantize: amax is of type float, expected a tensor": lambda: quantize(X, "nvfp4", amax=1.0),
    "amax has dtype bfloat16, expected float32": lambda: quantize(X, "nvfp4", amax=ONE.bfloat16()),
    "quantize_both: amax is of type float, expected a": lambda: quantize_both(X, "nvfp4", amax=1.0),
    "quantize: out is of type Tensor, expected a QuantizedTensor": lambda: quantize(X, "fp8", out=X),
    "quantize_both: out is of type QuantizedTensor, expected a pair": lambda: quantize_both(X, "fp8", out=FP8),
    "quantize: skip is of type bool, expected a tensor": lambda: quantize(X, "fp8", out=FP8, skip=True),
    "scales has dtype torch.float32, expected torch.float8_e8m0fnu or torch.uint8": lambda: quantize(
        X, "mxfp8", scales=X[:, :2]
    ),
    "dequantize: dtype is torch.int8, expected torch.float32": lambda: FP8.dequantize(torch.int8),
    "to: device is torch.float32, expected a device": lambda: FP8.to(torch.float32),
    "data has dtype torch.float8_e4m3fn, expected torch.float8_e5m2": lambda: from_parts(FP8.data, X, "mxfp8_e5m2"),
    "swiglu_backward: x is of type Tensor, expected a QuantizedTensor": lambda: swiglu_backward(X, X[:, :32]),
    "unexpected keyword argument 'blocks'": lambda: preset("fp8", blocks=(1, 32)),
}


@pytest.mark.parametrize("message", [*BAD_FORMATS, *BAD_VALUES, *BAD_TYPES])
def test_bad_arguments_are_named(message):
    with pytest.raises(TypeError if message in BAD_TYPES else ValueError, match=re.escape(message)):
        (BAD_FORMATS | BAD_VALUES | BAD_TYPES)[message]()


def test_tensors_on_two_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="gather is on cpu, expected cuda:0"):
        quantize(X.to(gpu), "fp8", gather=ROWS)
    with pytest.raises(ValueError, match="amax is on cpu, expected cuda:0"):
        quantize(X.to(gpu), "nvfp4", amax=ONE)
