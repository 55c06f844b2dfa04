"""What the manual's examples take for granted: for each page, a function that yields it block by block."""

import importlib
import itertools
from types import SimpleNamespace

import torch
from torch.distributed.device_mesh import init_device_mesh

import warpsmith as ws
from support.checkpoints import write_quantized
from support.clients import settings, small_tokenizer
from support.models import small_batch, small_model
from warpsmith.presets import PRESETS
from warpsmith.train.tokenizer import load_tokenizer

BF16 = torch.bfloat16


def _floats(dtype=torch.float32, **shapes):
    return {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}


def _experts(experts=8):
    choices = {"ids": torch.randint(8, (6, 2)), "weights": torch.rand(6, 2)}
    return _floats(x=(6, 32), gate_up=(experts, 32, 32), down=(experts, 32, 16)) | choices


def _ends():
    return {"ends": torch.tensor([2, 6], dtype=torch.int32)}


def readme():
    yield {"model": small_model()}
    yield _floats(weight=(4, 32))


def finetuning():
    yield {"model": small_model(), "batches": [small_batch()] * 2}
    yield {}
    yield {}


def lora():
    yield {"model": small_model(), "peft": importlib.import_module("peft")}
    write_quantized("quantized", "qwen3")
    yield {"folder": "quantized"}


def preference():
    small_model().save_pretrained("saved")
    small_tokenizer().save_pretrained("saved")
    pairs = [{"prompt": "1+1=", "chosen": "2", "rejected": "11"}] * 4
    config = importlib.import_module("trl").DPOConfig(**settings("run", "cpu", max_steps=1))
    yield {"name": "saved", "config": config, "pairs": importlib.import_module("datasets").Dataset.from_list(pairs)}


def pretraining():
    PRESETS["tiny-engram"].build(torch.device("cpu"), torch.float32).save_pretrained("runs/first/checkpoint-000200")
    yield {}


def precision():
    model, head = small_model(), _floats(hidden=(6, 32), head=(48, 32)) | {"target": torch.arange(6)}
    linear = _floats(weight=(16, 32), bias=(16,)) | {"existing": torch.nn.Linear(4, 4)}
    yield _experts() | head | linear | {"model": model}
    yield {}
    yield {"batches": [small_batch()] * 2, "optimizer": torch.optim.SGD(model.parameters())}


def distributed():
    yield {"model": small_model("qwen3_moe"), "device": torch.device("cpu"), "batches": [small_batch()] * 4}
    yield _experts(4) | {"mesh": init_device_mesh("cpu", (2,)), "model": ws.patch(small_model("qwen3_moe"))}
    yield {"model": ws.patch(small_model())}


def patching():
    yield {"model": small_model()}
    small_model("mixtral").save_pretrained("saved")
    yield {"name": "saved"}


def liger():
    return itertools.repeat({})


def ops():
    yield _floats(x=(3, 8), residual=(3, 8), weight=(8,), gate=(3, 8), up=(3, 8), packed=(3, 16))
    yield _floats(q=(1, 4, 6, 8), k=(1, 2, 6, 8), cos=(1, 6, 8), sin=(1, 6, 8))
    yield _floats(v=(1, 2, 6, 8), sinks=(4,)) | {"cu_seqlens": torch.tensor([0, 2, 6], dtype=torch.int32)}
    yield {}
    yield _floats(logits=(3, 9), hidden=(3, 8), head_weight=(9, 8)) | {"target": torch.arange(3)}
    yield {}
    log_q, log_p = torch.randn(2, 3, 9).log_softmax(-1)
    heads = _floats(student_hidden=(3, 8), student_weight=(9, 8), teacher_hidden=(3, 4), teacher_weight=(9, 4))
    yield heads | {"log_q": log_q, "log_p": log_p, "target": log_p.exp()}
    values = {"embedding": torch.nn.Embedding(32000, 256, dtype=BF16), "target": torch.arange(5)}
    yield values | _floats(BF16, hidden=(5, 256))


def moe():
    yield _experts() | _floats(router=(8, 32))
    yield _floats(a=(6, 8), b=(2, 8, 4), c=(6, 4)) | _ends()
    experts = [SimpleNamespace(weight=SimpleNamespace(main_grad=torch.zeros(4, 8))) for _ in range(2)]
    yield _floats(grad=(6, 4), x=(6, 8), main_grad=(2, 4, 8)) | {"experts": experts}
    yield _floats(logits=(5, 128), x=(5, 8)) | {"run_experts": lambda rows, _ends: rows}


def quantization():
    yield _floats(x=(32, 64))
    yield {}
    mapping = ws.routing.expert_mapping(torch.randint(4, (64, 2)), 4)
    yield _floats(BF16, gate_up=(128, 256), grad_y=(128, 128)) | _floats(weights=(64, 2)) | {"mapping": mapping}
    yield _floats(scale=(128,))
    yield _floats(BF16, w=(2, 128, 256), x=(6, 256), grad_y=(6, 128)) | _floats(main_grad=(2, 128, 256)) | _ends()


class _Attention(torch.nn.Module):
    def forward(self, x, mask, need_weights):
        return x * mask, mask


def engram_mhc():
    modules = {"attention_with_its_norm": _Attention(), "norm": ws.nn.RMSNorm(256), "mlp": torch.nn.Tanh()}
    yield modules | _floats(embeddings=(5, 256), mask=(5, 1))
    layers = torch.nn.Sequential(*(ws.nn.HyperConnection(torch.nn.Tanh(), 8, 4) for _ in range(5)))
    yield _floats(batch=(5, 4, 8)) | {"model": lambda batch: layers(batch).sum()}
    mixer = _floats(fn=(24, 32), scale=(3,), base=(24,)).values()
    yield _floats(residual=(5, 4, 8)) | {"layers": [(torch.tanh, mixer)] * 2}
    tokens = {"input_ids": torch.randint(256, (1, 5)), "position_ids": torch.arange(5)[None]}
    yield _floats(hidden=(1, 5, 4, 256)) | tokens | {"tokenizer": load_tokenizer("bytes")}


def backends():
    yield _floats(gate=(3, 8), up=(3, 8))
