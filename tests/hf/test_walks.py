"""A patched model's own `named_modules`, `named_parameters` and `train` against PyTorch's, and its guards' walk."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import warpsmith as ws
from support.models import small_batch, small_model

peft = pytest.importorskip("peft")


class Opinionated(nn.Linear):
    """It hides its children, and keeps them in evaluation."""

    def __init__(self):
        super().__init__(2, 2)
        self.inner = nn.Linear(2, 2)

    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield f"{prefix}!", self

    def train(self, mode=True):
        self.training, self.inner.training = mode, False
        return self


def config():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])


def pair(patches_first=False):
    stock = small_model()
    ours = copy.deepcopy(stock)
    ours = peft.get_peft_model(ws.patch(ours) if patches_first else ours, config())
    return peft.get_peft_model(stock, config()), ours if patches_first else ws.patch(ours)


def walked(model):
    """Names and kinds, and which of the entries are one object."""
    walks = [
        *(model.named_modules(prefix=prefix, remove_duplicate=once) for prefix in ("", "a") for once in (0, 1)),
        *(model.named_parameters("a", *flags) for flags in ((1, 1), (1, 0), (0, 1))),
        model.named_modules({model.get_base_model().model.layers[0]}),
        model.named_parameters(),
        model.get_base_model().named_parameters(),
        model.get_base_model().model.layers.named_parameters(),
        model.named_buffers(),
    ]
    firsts = {}
    return [[(name, type(x), firsts.setdefault(id(x), name)) for name, x in walk] for walk in walks]


def modes(model):
    return [model.training, *(modes(child) for child in model.children())]


def freeze_mode(module):
    module.eval().train = lambda mode=True: module


CHANGES = {
    "another adapter": lambda model, layers: (model.add_adapter("b", config()), model.set_adapter("b")),
    "deleted adapter": lambda model, layers: model.delete_adapter("b"),
    "replaced module": lambda model, layers: setattr(layers[0].mlp, "up_proj", Opinionated()),
    "shared module": lambda model, layers: setattr(layers[1], "input_layernorm", layers[0].input_layernorm),
    "tied weight": lambda model, layers: setattr(layers[1].mlp.up_proj, "weight", layers[1].mlp.gate_proj.weight),
    "no module": lambda model, layers: layers[0].register_module("absent", None),
    "own train": lambda model, layers: freeze_mode(layers[1].mlp),
    "own walk": lambda model, layers: setattr(layers[1].self_attn, "named_modules", lambda *_: iter(())),
    "compiled": lambda model, layers: layers[0].add_module("extra", torch.compile(nn.Linear(2, 2))),
    "one in evaluation": lambda model, layers: layers[0].self_attn.q_proj.lora_dropout.eval(),
    "the model's own walk": lambda model, layers: setattr(model, "named_modules", layers.named_modules),
    "other dtype": lambda model, layers: model.double(),
}


@pytest.mark.parametrize("patches_first", [False, True])
def test_they_follow_every_change(patches_first):
    stock, ours = models = pair(patches_first)
    assert "named_parameters" in vars(ours.get_base_model())
    assert {"named_modules", "train"} <= vars(ours.get_base_model().model.layers).keys()
    for name, change in CHANGES.items():
        for model in models:
            change(model, model.get_base_model().model.layers)
        assert walked(ours) == walked(stock), name
        for mode in (True, False, True):
            assert modes(ours.train(mode)) == modes(stock.train(mode)), name


def test_modules_may_be_replaced_during_a_walk():
    def names(model):
        for name, module in model.named_modules():
            if name.endswith("mlp"):
                module.up_proj = nn.Sequential(module.up_proj)
            yield name

    stock, ours = (list(names(model)) for model in pair())
    assert ours == stock
    assert any(name.endswith("up_proj.0") for name in ours)


@pytest.mark.parametrize("name", ["named_modules", "named_parameters", "train"])
def test_a_method_that_is_replaced_on_the_class_is_called(name):
    counts = []
    for model in pair():
        with mock.patch.object(nn.Module, name, autospec=True, side_effect=getattr(nn.Module, name)) as method:
            list(model.train().parameters())
        counts.append(method.call_count)
    assert counts[1] == counts[0] > 0


def test_copies_walk_their_own_modules():
    model = ws.patch(small_model())
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not {*clone.modules(), *clone.parameters()} & {*model.modules(), *model.parameters()}
        assert (clone.eval().model.layers[0].training, model.model.layers[0].training) == (False, True)
    for module in (pair()[1], model, model.model.layers):
        replica = module._replicate_for_data_parallel()
        assert next(replica.modules()) is replica
        assert replica.eval() is replica
        assert "named_parameters" not in vars(replica)


def test_accelerates_copy_with_compiled_layers_walks_as_the_stock_one():
    compile_regions = pytest.importorskip("accelerate.utils").compile_regions
    stock, ours = (compile_regions(model, backend="eager") for model in pair())
    assert walked(ours) == walked(stock)


def test_a_compiled_function_may_walk():
    def penalty(model):
        return sum(each.square().sum() for each in model.parameters()) + len(list(model.modules()))

    model = ws.patch(small_model(num_hidden_layers=1))
    assert torch.equal(torch.compile(penalty, backend="eager", fullgraph=True)(model), penalty(model))


def test_unpatch_takes_ours_away_and_leaves_the_users():
    stock, ours = pair()
    for model in (stock, ours):
        freeze_mode(model.get_base_model().model.layers)
    ws.unpatch(ws.patch(ours))
    assert [set(vars(each)) for each in ours.modules()] == [set(vars(each)) for each in stock.modules()]
    assert modes(ours.train()) == modes(stock.train())


@pytest.mark.parametrize("part", ["base_layer", "lora_A.b", "lora_B.b", "lora_dropout.b"])
def test_a_hook_in_an_adapter_gets_whole_rows_from_when_it_is_active(part):
    model, shapes = pair()[1], []
    model.add_adapter("b", config())
    hooked = model.get_base_model().model.layers[1].self_attn.q_proj.get_submodule(part)
    hooked.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    batch = small_batch() | {"attention_mask": (torch.arange(13) < torch.tensor([[13], [9]])).long()}
    batch["labels"][1, 9:] = -100
    assert ("base_model.model.model" in ws.patch_report(model).left) == (part == "base_layer")
    model.set_adapter("b")
    model(**batch)
    assert shapes == [(2, 13)]
