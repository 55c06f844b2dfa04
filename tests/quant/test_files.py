"""Saving, loading, and refusing damaged files."""

import json
import os
import re
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch

import warpsmith as ws
from warpsmith import quant
from warpsmith.selftest.oracles.quant import FORMATS, assert_same, assert_same_cast, sample

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_every_format_comes_back(device, path):
    shapes = {"ragged": (37, 13), "empty": (0, 8)}
    saved = {
        f"{name}.{label}": ws.quantize(sample(*shape, format, device=device)[None], format)
        for name, format in FORMATS.items()
        for label, shape in shapes.items()
    }
    quant.save(saved, path)
    loaded = quant.load(str(path), device=device)
    assert loaded.keys() == saved.keys()
    for name, q in loaded.items():
        assert_same_cast(q, saved[name])
        assert_same(q.scales, saved[name].scales)
        assert_same(q.dequantize(), saved[name].dequantize())


def test_ordinary_tensors_come_back_however_they_share_memory(path):
    weight, q = torch.nn.Parameter(torch.randn(4, 6)), ws.quantize(torch.randn(3, 8), "fp8")
    plain = {
        "embed": weight,
        "head": weight,
        "turned": weight.T,
        "row": weight[1],
        "step": torch.tensor(7),
        "é ü": q.data,
    }
    quant.save({**plain, "q": q, "tied": q}, path)
    for loaded in (quant.load(path), safetensors.torch.load_file(path)):
        for name, tensor in plain.items():
            assert loaded[name].dtype == tensor.dtype
            assert_same(loaded[name], tensor)
    assert_same_cast(quant.load(path)["tied"], q)


def test_a_file_of_version_1_opens():
    """Each tensor in it was cast from these values."""
    values = torch.tensor([[6, -3, 1.5, 0], [0.75, 6, -1.5, 3], [0, -6, 6, 6]]) * 448
    loaded = quant.load(VERSION_1)
    assert_same(loaded.pop("plain"), values)
    assert list(loaded) == ["fp8", "fp8-packed", "mxfp8-columns-swizzled", "mxfp4", "nvfp4", "e5m6"]
    for name, q in loaded.items():
        assert_same_cast(q, ws.quantize(values, FORMATS[name]))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    quant.save({"old": torch.ones(1)}, path)

    def full(_descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        quant.save({"new": torch.ones(1)}, path)
    assert list(quant.load(path)) == ["old"]
    assert list(path.parent.iterdir()) == [path]


def test_the_file_has_the_usual_permissions(path):
    quant.save({}, path)
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    assert quant.load(path) == {}


def test_loaded_tensors_outlive_their_file(path):
    quant.save({"x": torch.ones(5000)}, path)
    loaded = quant.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert loaded["x"].sum() == 5000


def test_every_truncation_and_an_overlong_header_are_refused(path):
    quant.save({"w": ws.quantize(torch.ones(2, 16), "nvfp4")}, path)
    whole = path.read_bytes()
    for content in (
        *(whole[:size] for size in range(len(whole))),
        struct.pack("Q", 2**60) + whole[8:],
        whole + b"x",
    ):
        path.write_bytes(content)
        with pytest.raises(
            quant.FileFormatError, match=r"weights\.safetensors' is truncated or is not a safetensors"
        ):
            quant.load(path)


def rewrite_header(path, edit):
    """`edit(header, metadata, entry)` may change any of them."""
    content = path.read_bytes()
    end = 8 + struct.unpack("Q", content[:8])[0]
    header = json.loads(content[8:end])
    metadata = header["__metadata__"]
    text = metadata["warpsmith.quantized"]
    index = json.loads(text)
    edit(header, metadata, index["w"])
    if metadata.get("warpsmith.quantized") == text:
        metadata["warpsmith.quantized"] = json.dumps(index)
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("Q", len(encoded)) + encoded + content[end:])


DAMAGE = {
    "no 'warpsmith.version', expected a file from ws.quant.save": lambda h, m, e: h.pop("__metadata__"),
    "version is '2', expected 1; a later warpsmith wrote it": lambda h, m, e: m.update({"warpsmith.version": "2"}),
    "version is 'one', expected 1": lambda h, m, e: m.update({"warpsmith.version": "one"}),
    "'warpsmith.quantized' in its metadata is missing": lambda h, m, e: m.pop("warpsmith.quantized"),
    "damaged, expected a JSON object": lambda h, m, e: m.update({"warpsmith.quantized": "[" * 10**5}),
    "the entry of 'w' is damaged": lambda h, m, e: e.pop("shape"),
    "missing or unknown choices: square": lambda h, m, e: e["format"].pop("square"),
    "missing or unknown choices: sparse": lambda h, m, e: e["format"].update(sparse=True),
    "element is 'e3m2', expected one of": lambda h, m, e: e["format"].update(element="e3m2"),
    "element is e4m3, expected e2m1": lambda h, m, e: e["format"].update(element="e4m3"),
    "block is {}, expected two sides": lambda h, m, e: e["format"].update(block={}),
    "shape is [-2, 16], expected": lambda h, m, e: e.update(shape=[-2, 16]),
    "shape is [2.0, 16], expected": lambda h, m, e: e.update(shape=[2.0, 16]),
    "shape is [True, 2, 16], expected": lambda h, m, e: e.update(shape=[True, 2, 16]),
    "expected sizes below 2^63": lambda h, m, e: e.update(shape=[2**70, 0, 16]),
    "'w.codes' is U8 [2, 8], expected U8 [1099511627776, 8]": lambda h, m, e: e.update(shape=[2**40, 16]),
    "'w.scales' is U8 [2], expected U8 [512]": lambda h, m, e: e["format"].update(layout="swizzled"),
    "'w.amax' is I32 [1], expected F32 [1]": lambda h, m, e: h["w.amax"].update(dtype="I32"),
    "it has no tensor 'w.amax'": lambda h, m, e: h.update(other=h.pop("w.amax")),
    "'w' names a quantized and an ordinary tensor": lambda h, m, e: h.update(w=h.pop("bias")),
    "is truncated": lambda h, m, e: h["w.codes"].update(shape=[2**40, 8], data_offsets=[0, 2**43]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_inconsistent_file_is_refused(path, message):
    quant.save({"w": ws.quantize(torch.ones(2, 16), "nvfp4"), "bias": torch.ones(2)}, path)
    rewrite_header(path, lambda *_: None)
    assert set(quant.load(path)) == {"w", "bias"}
    rewrite_header(path, DAMAGE[message])
    with pytest.raises(quant.FileFormatError, match=rf"load: '.*weights\.safetensors' .*{re.escape(message)}"):
        quant.load(path)


def test_bad_arguments(path):
    q = ws.quantize(torch.ones(2, 16), "fp8")
    with pytest.raises(ValueError, match=r"the name 'w\.scales' is taken in the file"):
        quant.save({"w": q, "w.scales": torch.ones(1)}, path)
    with pytest.raises(TypeError, match="save: tensors is of type QuantizedTensor, expected a dict"):
        quant.save(q, path)
    with pytest.raises(TypeError, match="save: 'w' is of type list, expected a tensor or a QuantizedTensor"):
        quant.save({"w": [1.0]}, path)
    with pytest.raises(TypeError, match="save: the name 0 is of type int, expected a str"):
        quant.save({0: q}, path)
    with pytest.raises(FileNotFoundError, match="nowhere' is not a folder"):
        quant.save({"w": q}, path.parent / "nowhere" / path.name)
    with pytest.raises(FileNotFoundError, match="is not a file"):
        quant.load(path.parent)
    assert not list(path.parent.iterdir())
