"""The plan of a forward pass: padding, packing, shared prompts, the default cache and replays."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import AttentionInterface

import warpsmith as ws
from support.families import MULTIMODAL, SPECIMENS, TEXT, assert_same_step, specimen, step
from support.models import (
    VOCABULARY,
    assert_same_results,
    assert_same_training,
    loss_and_gradients,
    randomized,
    small_model,
)
from support.steps import kernel_calls, layer_runs
from warpsmith.hf.forwards import loss
from warpsmith.layers.attention_kernels import Documents, Masked
from warpsmith.selftest.compare import assert_close, assert_identical, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:`hidden_state` is deprecated")
#: Their attention is not ours, or not causal.
UNPLANNED = {"deepseek_v4", "paligemma"}
PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
PADDING = {
    "right": ["1111111111111", "1111111110000"],
    "left": ["0000111111111", "0011111111111"],
    "inner": ["0111001111100", "1101111101111"],
    "empty-row": ["0000000000000", "1111111111100"],
}


def mask_of(rows, device="cpu"):
    return torch.tensor([list(map(int, row)) for row in rows], device=device)


def padded(rows, device="cpu", labels_padding=False):
    mask = mask_of(rows, device)
    ids = torch.randint(3, VOCABULARY, mask.shape, device=device)
    after_padding = torch.cat([mask[:, :1], mask[:, :-1]], 1) == 0
    labels = ids if labels_padding else ids.masked_fill((mask == 0) | after_padding, -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": mask, "use_cache": False}


def tokens_seen(model, **batch):
    """Those of each node that has planned attention in it."""
    with layer_runs() as runs:
        model(**batch)
    return {run.inputs[0].shape[:-1].numel() for run in runs if any(run.steps(Masked | Documents))}


def pair(family="llama", **options):
    stock = small_model(family, **options)
    return stock, ws.patch(copy.deepcopy(stock))


@pytest.mark.parametrize("name", SPECIMENS)
def test_every_family_on_a_padded_batch(name):
    stock, batch = specimen(name)
    mask = mask_of(["1111111111000", "0111111111111"])
    batch |= {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}
    batch.pop("output_router_logits", None)
    patched = ws.patch(copy.deepcopy(stock))
    assert_same_step(stock.train(name != "phi3"), patched.train(name != "phi3"), batch)  # Its dropout would differ.
    compacts = any("no padding" in text for text in ws.patch_report(patched).replaced.values())
    assert tokens_seen(patched, **batch) == (set() if name in UNPLANNED else {22 if compacts else 26})


@pytest.mark.parametrize("name", TEXT)
def test_every_family_on_a_packed_batch(name):
    stock, batch = specimen(name)
    batch["position_ids"] = torch.stack([torch.arange(13) % 8, torch.arange(13) % 3 + 2])
    assert_same_step(stock, ws.patch(copy.deepcopy(stock)), batch)


@pytest.mark.parametrize("labels_padding", [False, True], ids=["masked", "labelled"])
@pytest.mark.parametrize("where", PADDING)
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "mixtral"])
def test_padding_anywhere(family, where, labels_padding):
    (stock, patched), batch = pair(family), padded(PADDING[where], labels_padding=labels_padding)
    assert_same_training(stock, patched, **batch)
    read = torch.cat([batch["labels"][:, 1:] != -100, torch.zeros(2, 1, dtype=torch.bool)], 1)
    assert tokens_seen(patched, **batch) == {int((batch["attention_mask"].bool() | read).sum())}


@pytest.mark.parametrize(
    ("where", "attention", "checkpoints"),
    [("right", "sdpa", True), ("inner", "sdpa", False), ("left", "eager", False), ("shared", "sdpa", False)],
)
def test_a_loss_of_ones_own_on_the_router_logits_gets_the_stock_gradients(where, attention, checkpoints):
    stock, patched = pair("qwen3_moe", attn_implementation=attention, use_sliding_window=False)
    batch = prompted() | {"attention_mask": None} if where == "shared" else padded(PADDING[where])

    def gradients(model):
        if checkpoints:
            model.gradient_checkpointing_enable()
        output = model(**batch, output_router_logits=True)
        (output.loss + torch.stack(output.router_logits).logsumexp(-1).square().mean()).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_same_results(gradients(patched), gradients(stock))


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_head_runs_on_labelled_tokens_alone(has_mask, monkeypatch):
    batch, seen = padded(PADDING["inner"]) | ({} if has_mask else {"attention_mask": None}), []
    monkeypatch.setattr(
        loss, "linear_cross_entropy", lambda hidden, *_, **__: seen.append(len(hidden)) or hidden.sum()
    )
    pair()[1](**batch)
    assert seen == [(batch["labels"][:, 1:] != -100).sum()]


@pytest.mark.parametrize("how", ["left", "custom"])
def test_a_loss_that_is_not_ours_may_read_padding(how):
    stock, batch = small_model(), padded(PADDING["right"], labels_padding=how == "left")
    if how == "custom":
        stock.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_training(stock, ws.patch(copy.deepcopy(stock), leave=["loss"] if how == "left" else []), **batch)


def with_head(task, **options):
    config = small_model(classifier_dropout=0.0, **options).config
    stock = randomized(getattr(transformers, f"AutoModelFor{task}").from_config(config)).train()
    return stock, ws.patch(copy.deepcopy(stock))


@pytest.mark.parametrize("where", ["right", "left"])
@pytest.mark.parametrize("given", ["ids", "another-pad", "embeddings"])
def test_a_classifier_may_pool_padding(given, where):
    (stock, patched), batch = with_head("SequenceClassification", pad_token_id=0), padded(PADDING[where])
    mask, batch["labels"] = batch["attention_mask"], torch.tensor([0, 1])
    batch["input_ids"] = batch["input_ids"].masked_fill(mask == 0, int(given == "another-pad"))
    if given == "embeddings":  # As under prompt tuning.
        batch["inputs_embeds"] = stock.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert_same_step(stock, patched, batch)
    assert tokens_seen(patched, **batch) == {int(mask.sum()) + (where == "right" and given != "ids")}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("where", ["right", "left"])
@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_a_head_on_every_token_may_read_padding(task, where, attention):
    (stock, patched), batch = with_head(task, attn_implementation=attention), padded(PADDING[where])
    for model in (stock, patched):  # A span head's bias has no gradient but rounding.
        [*model.parameters()][-1].requires_grad_(False)
    span = {"start_positions": torch.tensor([5, 6]), "end_positions": torch.tensor([7, 8]), "labels": None}
    assert_same_step(
        stock, patched, batch | (span if task == "QuestionAnswering" else {"labels": batch["input_ids"] % 2})
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("where", [*PADDING, "shared"])
def test_without_labels_the_logits_of_padding_are_the_stock_ones(where, attention):
    stock, patched = pair(attn_implementation=attention)
    batch = prompted() if where == "shared" else padded(PADDING[where])
    del batch["labels"]

    def results(model):
        (logits := model(**batch).logits).square().mean().backward()
        return {"logits": logits} | {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_same_results(results(patched), results(stock))
    if (where, attention) == ("shared", "sdpa"):
        assert max(tokens_seen(patched, **batch)) < batch["input_ids"].numel()


def test_eager_attention_keeps_its_own_result_for_labelled_padding():
    stock, patched = pair(attn_implementation="eager")
    assert_same_training(stock, patched, **padded(PADDING["left"], labels_padding=True))


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("layout", ["right", "inner", "packed"])
def test_16_bits_on_a_gpu(gpu, family, layout):
    options = {"num_experts_per_tok": 8, "topk_group": 4}
    model = small_model(family, gpu, torch.bfloat16, **options)
    lengths = torch.tensor([[300], [41], [170]], device=gpu)
    mask = torch.arange(300, device=gpu) < lengths
    mask[:, 20:25] &= layout != "inner"
    batch = padded(["".join(str(int(bit)) for bit in row) for row in mask.tolist()], gpu)
    if layout == "packed":
        batch |= {"attention_mask": None, "position_ids": torch.arange(300, device=gpu) % lengths}
    exact = loss_and_gradients(copy.deepcopy(model).double(), **batch)

    def error(model):
        results = loss_and_gradients(model, **batch)
        return relative_error(*(torch.cat([x.flatten() for x in of.values()]) for of in (results, exact)))

    stock = error(model)
    assert error(ws.patch(model)) < 1.2 * stock
    is_ours = ws.explain_backend("attention", gpu).backend == "sm90"
    assert tokens_seen(model, **batch) or not (is_ours or (family, layout) == ("mistral", "right"))


@torch.no_grad()
def test_the_backbone_alone_gives_the_stock_outputs_on_real_tokens():
    (stock, patched), batch = pair("qwen3_moe"), padded(PADDING["inner"])
    del batch["labels"]
    options, real = {"output_hidden_states": True, "output_router_logits": True}, batch["attention_mask"].bool()
    expected, actual = stock.model(**batch, **options), patched.model(**batch, **options)
    assert list(actual) == list(expected)
    assert actual.hidden_states[-1] is actual.last_hidden_state
    for name in ("hidden_states", "router_logits"):
        for ours, theirs in zip(actual[name], expected[name], strict=True):
            assert ours.shape == theirs.shape
            assert_close(ours.view(2, 13, -1)[real], theirs.view(2, 13, -1)[real], ulps=32)
            assert not ours.view(2, 13, -1)[~real].any()


def test_explicit_offsets_part_documents():
    stock, patched = pair()
    ids, positions = torch.randint(VOCABULARY, (1, 13)), torch.tensor([[*range(9), *range(4)]])
    expected = stock(ids, position_ids=positions, use_cache=False).logits
    offsets = torch.tensor([0, 9, 13, 13], dtype=torch.int32)
    options = {"attention_mask": torch.ones_like(ids), "position_ids": positions, "cu_seq_lens_q": offsets}
    assert_close(patched(ids, **options).logits, expected, ulps=32)
    with pytest.raises(ValueError, match="cu_seq_lens_q runs from 0 to 26, expected offsets among the batch's 13"):
        patched(ids, cu_seq_lens_q=offsets * 2)


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_gemma4_gives_the_logits_that_are_kept(kept):
    stock, batch = specimen("gemma4_text")
    batch = {"input_ids": batch["input_ids"], "attention_mask": mask_of(PADDING["right"]), "use_cache": False}
    ours, theirs = (each(**batch, logits_to_keep=kept).logits for each in (ws.patch(copy.deepcopy(stock)), stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_gemma2s_cap_holds_under_sdpa():
    stock, batch = specimen("gemma2")
    patched = ws.patch(copy.deepcopy(stock))
    patched.config._attn_implementation = "sdpa"
    assert_same_step(stock, patched, batch)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
@pytest.mark.parametrize("clone", [lambda cache: cache, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_default_cache_costs_no_padding_and_can_be_continued(family, clone):
    (stock, patched), batch = pair(family), padded(PADDING["left"])
    del batch["use_cache"]
    assert tokens_seen(patched, **batch) == {20}

    @torch.no_grad()
    def continued(model):
        cache = clone(model(**batch).past_key_values)
        mask = torch.cat([batch["attention_mask"], torch.ones(2, 3)], 1)
        return model(batch["input_ids"][:, -3:], attention_mask=mask, past_key_values=cache).logits

    assert_close(continued(patched), continued(stock), ulps=32)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_gradients_flow_through_the_default_cache(family):
    batch = padded(PADDING["left"])

    def gradients(model):
        cache = model(batch["input_ids"], batch["attention_mask"]).past_key_values
        mask = torch.cat([batch["attention_mask"], torch.ones(2, 3)], 1)
        ids = batch["input_ids"][:, -3:]
        return loss_and_gradients(model, input_ids=ids, labels=ids, attention_mask=mask, past_key_values=cache)

    expected, actual = map(gradients, pair(family))
    assert_same_results(actual, expected)


def prompted():
    """Three answers to one prompt, two of which begin alike; one to another; and the start of that one."""
    ids = torch.randint(3, VOCABULARY, (5, 13))
    ids[[2, 3], :6], ids[4] = ids[0, :6], ids[1]
    ids[3, :8], ids[2, 6], ids[3, 8], ids[:2, 1] = ids[0, :8], 1, 1, torch.tensor([1, 2])
    ids[[2, 3], 1], ids[4, 1] = 1, 2
    mask = (torch.arange(13) < torch.tensor([[13], [10], [9], [11], [7]])).long()
    labels = ids.masked_fill((mask == 0) | (torch.arange(13) < 6), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_a_shared_prompt_is_computed_once(family):
    (stock, patched), batch = pair(family, use_sliding_window=False), prompted()
    assert_same_training(stock, patched, **batch)
    assert tokens_seen(patched, **batch) == {13 + 10 + (9 - 6) + (11 - 8)}


@pytest.mark.parametrize("why", ["window", "dropout", "noise", "positions"])
def test_prompts_that_would_differ_are_not_shared(why):
    batch, options = prompted(), {"resid_pdrop": 0.1, "pad_token_id": 0, "eos_token_id": 2}
    model = ws.patch(
        small_model("phi3", **options)
        if why == "dropout"
        else small_model("mistral" if why == "window" else "llama")
    )
    if why == "noise":
        model.model.embed_tokens.register_forward_hook(lambda *given: given[2] + torch.rand_like(given[2]))
    if why == "positions":
        batch["position_ids"] = torch.arange(13) + torch.arange(5)[:, None]
    assert tokens_seen(model, **batch) == {50}


@pytest.mark.parametrize("how", ["pre-hook", "inner-hook", "forward", "dropout"])
def test_rows_whose_embeddings_differ_are_not_shared(how):
    def noisy(x):
        return x + torch.rand_like(x)

    for model in (models := pair()):
        inner = model.model.embed_tokens
        if how == "pre-hook":
            inner.register_forward_pre_hook(lambda _, args: args[0] * torch.randint_like(args[0], 2))
        elif how == "forward":
            inner.forward = lambda ids, stock=inner.forward: noisy(stock(ids))
        else:
            model.model.embed_tokens = torch.nn.Sequential(inner, torch.nn.Dropout(0.5 * (how == "dropout")))
        if how == "inner-hook":
            inner.register_forward_hook(lambda *given: noisy(given[2]))
    assert_same_step(*models, prompted())


def test_the_hidden_states_get_their_gradients():
    def gradients(model):
        output = model(**batch, output_hidden_states=True)
        return dict(enumerate(torch.autograd.grad(output.loss, output.hidden_states)))

    batch = prompted()
    expected, actual = map(gradients, pair())
    assert_same_results(actual, expected)


def test_layers_may_be_repeated():
    for model in (models := pair()):
        model.model.layers += list(model.model.layers)
        model.config.num_hidden_layers = 4
    assert_same_training(*models, **padded(PADDING["right"]))


def test_a_hook_inside_a_layer_sees_whole_rows():
    (stock, patched), seen = pair(), []
    patched.model.layers[1].mlp.up_proj.register_forward_hook(lambda *given: seen.append(given[2].shape[:2]))
    assert_same_training(stock, patched, **padded(PADDING["right"]))
    assert seen == [(2, 13)]
    assert "a hook on a Linear would see other shapes" in ws.patch_report(patched).left["model"]


@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_global_backward_hook_sees_every_projection():
    def hook(module, grads):
        return (2 * grads[0],) if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_full_backward_pre_hook(hook):
        assert_same_training(*pair(), **padded(PADDING["right"]))


def read_mask(model, _):
    def hook(_module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].transpose(2, 3)}

    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def replace_function(_, monkeypatch):
    def attend(_module, q, _k, _v, _mask, **_options):
        return q.transpose(1, 2).contiguous(), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", attend)


def replace_sdpa(_, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)


@pytest.mark.parametrize(
    ("change", "reason"),
    [(read_mask, "may read the mask"), (replace_function, "is replaced"), (replace_sdpa, "is replaced")],
)
def test_the_plan_stands_back_and_says_why(change, reason, monkeypatch):
    models, batch = pair(), padded(PADDING["right"])
    for model in models:
        change(model, monkeypatch)
    expected, actual = (model(**batch).loss for model in models)
    assert_close(actual, expected, ulps=8)
    assert reason in ws.patch_report(models[1]).left["model"]


@pytest.mark.parametrize(
    "extra",
    [
        {"use_cache": True},
        {"is_causal": False},
        {"attention_mask": torch.rand(2, 1, 13, 13) < 0.9},
        {"attention_mask": torch.rand(2, 1, 13, 13)},
        {"attention_mask": torch.ones(2, 4, 13, 13, dtype=torch.bool).tril()},
        {"attention_mask": torch.full((2, 1, 13, 13), torch.finfo().min).triu()},
    ],
    ids=["cache", "bidirectional", "gaps", "bias", "by-head", "first-query-sees-nothing"],
)
def test_calls_that_need_the_stock_masks(extra):
    (stock, patched), batch = pair(), padded(PADDING["right"]) | extra
    assert_same_training(stock, patched, **batch)
    assert not tokens_seen(patched, **batch)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "granite", "gpt_oss"])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_whatever_is_kept_the_bits_are_the_same(name, precision):
    model, batch = specimen(name, dtype=torch.bfloat16)
    batch |= {"attention_mask": mask_of(PADDING["inner"])}
    expected = step(ws.patch(model, precision), batch)
    model.gradient_checkpointing_enable()
    policies = set()
    for memory in (0, 1e-5, 2e-5, 3e-5, 1, "auto"):
        with layer_runs() as runs:
            assert_identical(step(ws.patch(model, precision, memory=memory), batch), expected)
        policies |= {run.program.stores for run in runs}
    assert {None, ("low_rank",), ("low_rank", "attention", "mlp", "qkv", "attended")} < policies


@pytest.mark.parametrize(("memory", "replayed"), [(0, 3), (1, 0)])
def test_a_replay_leaves_out_the_down_projection(memory, replayed):
    model = ws.patch(small_model("mixtral", num_hidden_layers=1), memory=memory)
    model.gradient_checkpointing_enable()
    output = model(**padded(PADDING["right"]))
    with kernel_calls() as calls:
        output.loss.backward()
    assert calls["attention_forward"] == bool(replayed)
    assert calls["reduce_forward"] == 3  # The gradients of the live tokens, the experts' input and their weights.


def keep_ours(_context, operator, *_, **__):
    is_kept = operator.namespace == "warpsmith" or operator in PRODUCTS
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("policy", [PRODUCTS, keep_ours], ids=["products", "ours"])
@pytest.mark.parametrize("name", [name for name in SPECIMENS if name not in MULTIMODAL][::3])
@pytest.mark.parametrize("leave", [(), ("plan",)], ids=["planned", "unplanned"])
def test_selective_checkpointing_gives_the_stock_gradients(name, policy, leave):
    stock, batch = specimen(name)
    patched = ws.patch(copy.deepcopy(stock), leave=leave)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    patched.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same_step(stock, patched, batch)


def test_a_bad_memory_is_named():
    with pytest.raises(ValueError, match="memory is 'all', expected \"auto\" or a number of GiB"):
        ws.patch(small_model(), memory="all")


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("is_additive", [False, True], ids=["bool", "additive"])
def test_a_mask_of_the_users_own(is_additive, rows):
    (stock, patched), batch = pair("mistral"), padded(["1" * 13] * 2)
    seen = torch.ones(rows, 1, 13, 13, dtype=torch.bool).tril()
    seen[..., :4, :4], seen[-1, :, 9:, :9], seen[..., 6] = True, False, False  # A prefix, a document, a hidden key.
    batch["attention_mask"] = torch.where(seen, 0, torch.finfo().min) if is_additive else seen
    assert_same_training(stock, patched, **batch)
    assert_same_results(*({"logits": model(**batch).logits} for model in (patched, stock)))
    assert tokens_seen(patched, **batch) == {26}


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("where", ["right", "left", None])
@pytest.mark.parametrize("has_images", [False, True], ids=["text", "images"])
def test_image_spans_see_both_ways(has_images, where, implementation):
    stock, batch = specimen("gemma3")
    stock.set_attn_implementation(implementation)
    if not has_images:
        batch = padded(["1" * 13] * 2)
    mask = mask_of(
        {"right": ["1" * 13, "1" * 11 + "00"], "left": ["0" + "1" * 12] * 2, None: ["1" * 13] * 2}[where]
    )
    labels = batch["labels"].masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    batch |= {"attention_mask": mask, "labels": labels}
    patched = ws.patch(copy.deepcopy(stock))
    assert_same_step(stock, patched, batch)
    assert tokens_seen(patched, **batch) == {int(mask.sum())}


@pytest.mark.parametrize("are_ids", [False, True])
def test_whole_rows_need_no_wait_for_the_stream(are_ids, gpu):
    model, batch = ws.patch(small_model("llama", gpu, torch.bfloat16)), padded(PADDING["right"], gpu)
    ids, labels = batch["input_ids"], batch["input_ids" if are_ids else "labels"]
    model(ids, labels=labels).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert tokens_seen(model, input_ids=ids, labels=labels) == {26}
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_labels_that_a_busy_gpu_has_yet_to_make_are_awaited(gpu):
    model, batch = ws.patch(small_model("llama", gpu, torch.bfloat16)), padded(PADDING["right"], gpu)
    ids, labels = batch["input_ids"], batch["labels"]
    expected = model(ids, labels=labels).loss
    model(ids, labels=labels.flip(0))  # What the host's buffer would still hold.
    torch.cuda._sleep(10**8)
    assert torch.equal(model(ids, labels=labels).loss, expected)
