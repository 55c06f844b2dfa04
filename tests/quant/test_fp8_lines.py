"""The casts that feed FP8 matmuls, at the shapes for which a GPU has kernels of their own: whole blocks of
columns, and a multiple of 16 rows."""

import numpy as np
import pytest
import torch

import warpsmith as ws
from warpsmith.reference import quant as oracle
from warpsmith.selftest.oracles.quant import (
    FP8_COLUMNS,
    FP8_ROWS,
    FP8_TILES,
    array,
    assert_same_cast,
    check_cast,
    preset,
    quantized,
    sample,
)

WEIGHT = preset("fp8_128x128")
CASES = {
    "rows": (FP8_ROWS,),
    "columns": (FP8_COLUMNS,),
    "both": (FP8_ROWS, FP8_COLUMNS),
    "input": (FP8_ROWS, FP8_TILES),
    "weight": (WEIGHT, WEIGHT.columnwise()),
    "unlike": (FP8_COLUMNS.replace(rule="ceil", layout="column", amax_floor=0.5), WEIGHT.replace(layout="column")),
    "transposed-scales": tuple(each.replace(transposed_scales=True) for each in (FP8_ROWS, FP8_COLUMNS)),
}
CHANNELS = preset("fp8").columnwise()
RECAST = {
    "columns": FP8_COLUMNS,
    "tiles": FP8_TILES,
    "channels": CHANNELS,
    "channels-column": CHANNELS.replace(layout="column"),
}
every_case = pytest.mark.parametrize("formats", CASES.values(), ids=CASES)


def indices(count, rows, device):
    """The last tile is all padding."""
    index = torch.randint(-3, rows, (count,), dtype=torch.int32)
    index[count // 128 * 128 :] = -1
    return index.to(device)


def with_bad_values(x):
    x[1, 2], x[2, 130], x[130, 3], x[140, 200], x[143, 255] = torch.nan, torch.inf, -torch.inf, 1e-39, 3e38
    x[5], x[:, 7] = torch.nan, torch.nan
    return x


@pytest.mark.sanitizer
@every_case
def test_plain_sliced_transposed_and_gathered(device, fenced, formats):
    x = sample(144, 384, device=device)
    check_cast(x, *formats)
    check_cast(x.T, *formats)
    index, part = indices(272, 144, device), x[:, 128:]
    check_cast(part, *formats, values=oracle.gather(array(part), array(index)), gather=index)


@every_case
def test_nan_inf_and_subnormals(device, fenced, formats):
    check_cast(with_bad_values(sample(144, 256, device=device)), *formats)


@pytest.mark.sanitizer
@pytest.mark.parametrize("rule", ["amax", "ceil"])
@pytest.mark.parametrize("source", [FP8_ROWS, preset("fp8", rule="ceil")], ids=["column", "row"])
@pytest.mark.parametrize("target", RECAST.values(), ids=RECAST)
def test_requantizing_rows_to_columns(device, fenced, source, target, rule):
    format, index = target.replace(rule=rule), indices(272, 144, device)
    for x in (sample(144, 384, device=device), with_bad_values(sample(144, 256, device=device))):
        q, values = quantized(x, source)
        check_cast(q, format, values=values)
        check_cast(q, format, values=oracle.gather(values, array(index)), gather=index)


@pytest.mark.sanitizer
def test_a_gather_of_padding_from_no_rows(device, fenced):
    x, index = sample(0, 128, device=device), torch.full((16,), -1, dtype=torch.int32, device=device)
    for source in (x, ws.quantize(x, FP8_ROWS)):
        check_cast(source, FP8_COLUMNS, values=np.zeros((16, 128), np.float32), gather=index)


@pytest.mark.sanitizer
@pytest.mark.parametrize("requantizes", [False, True])
def test_a_row_past_the_end_is_nan_and_the_skip_flag_counts(gpu, fenced, requantizes):
    x, index = sample(9, 128, device=gpu), indices(144, 9, gpu)
    x, values = quantized(x, FP8_ROWS) if requantizes else (x, array(x))
    values = oracle.gather(values, array(index))
    index[3], index[140], values[[3, 140]] = 9, 2**31 - 1, np.nan
    [(out, _)] = check_cast(x, FP8_COLUMNS, values=values, gather=index)
    ws.quantize(x, FP8_COLUMNS, gather=index.flip(0), out=out, skip=torch.ones(1, device=gpu))
    assert_same_cast(out, ws.quantize(x, FP8_COLUMNS, gather=index))
