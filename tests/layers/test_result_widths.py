"""The sizes by which a checkpointed layer chooses what to keep."""

import pytest
import torch

import warpsmith as ws
from support.models import small_model
from support.steps import layer_runs
from warpsmith.layers.decoder import DecoderLayer


@pytest.mark.parametrize("target", ["o_proj", "down_proj"])
def test_a_product_under_dora_is_counted(target):
    peft = pytest.importorskip("peft")
    model = ws.patch(peft.get_peft_model(small_model(), peft.LoraConfig(target_modules=[target], use_dora=True)))
    ids = torch.arange(1, 9)[None]
    with layer_runs() as runs:
        model(input_ids=ids, labels=ids)
    widths = [run.program.step.result_widths(run.inputs) for run in runs if type(run.program.step) is DecoderLayer]
    assert [each["unscaled"] for each in widths] == [model.config.hidden_size] * model.config.num_hidden_layers
