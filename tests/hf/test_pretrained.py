"""A real model, with the large activations and confident logits that random weights lack."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import warpsmith as ws
from support.models import loss_and_gradients
from warpsmith.cli import main
from warpsmith.selftest.compare import relative_error
from warpsmith.train.documents import builtin_documents

pytestmark = pytest.mark.pretrained
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module", autouse=True)
def _downloaded():
    try:
        snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


def test_stock_loss_and_gradients(device):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).train()
    ids = (
        AutoTokenizer.from_pretrained(NAME)(builtin_documents()[0], return_tensors="pt")
        .input_ids[:, :96]
        .to(device)
    )
    exact_model = copy.deepcopy(model).double()
    exact_model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[0, :-1], labels[0, 1:])
    exact = loss_and_gradients(exact_model, input_ids=ids, labels=ids)
    stock_loss = model(ids, labels=ids).loss.item()
    patched = loss_and_gradients(ws.patch(model), input_ids=ids, labels=ids)
    assert len(ws.patch_report(model).replaced) == 30 * 5 + 2
    assert patched["loss"].item() == pytest.approx(stock_loss, rel=1e-5)
    # Against the stock model in FP64: in FP32 its own softmax puts some gradients off by 6e-4.
    for name in exact:
        assert relative_error(patched[name], exact[name]) < 2e-4, name


def test_fine_tunes_on_a_text_file(tmp_path):
    (tmp_path / "text.txt").write_text(builtin_documents()[0][:600])
    flags = f"--data {tmp_path}/text.txt --out {tmp_path} --steps 6 --seq-len 64 --batch-size 2 --warmup-steps 1"
    assert main(["train", "--model", NAME, "--lr", "2e-4", "--save-every", "0", *flags.split()]) == 0
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2
