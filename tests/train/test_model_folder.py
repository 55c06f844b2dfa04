"""Settings in a model's folder that people edit."""

import json
from pathlib import Path

import pytest

from support.runs import command, write_model
from warpsmith.train.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def _model(_run_folder):
    write_model("model")


def _set(file, **values):
    path = Path("model", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def _generate(*flags, **options):
    return command("generate", "model", "--prompt", "hi", "--max-new-tokens", 4, *flags, **options)


@pytest.mark.parametrize(
    "values",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "temperature": 0},
        {"stop_strings": ["never written"]},
    ],
)
def test_generation_settings_give_the_likeliest_answer(values):
    expected = _generate("--temperature", 1e-50)
    _set("generation_config.json", **values)
    assert _generate() == expected


def test_what_generate_cannot_follow_is_named():
    assert "leave out --no-chat" in _generate("--no-chat", "--system", "Be brief.", status=1)
    _set("generation_config.json", repetition_penalty=-1.0)
    assert "penalty" in _generate(status=1)


@pytest.mark.parametrize("values", [{"rms_norm_eps": "1e-3"}, {"rope_parameters": {"rope_type": "yarn"}}])
def test_a_bad_value_in_the_config_is_named(train, values):
    _set("config.json", **values)
    assert next(iter(values)) in train("--model", "model", status=1)


def test_broken_generation_settings_are_not_dropped(train):
    Path("model/generation_config.json").write_text('{"eos_token_id": [2, 7],}')
    assert "generation_config.json" in train("--model", "model", status=1)


def test_a_templates_byte_order_mark_is_no_text():
    Path("model/chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    assert load_tokenizer("model").apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi"


@pytest.mark.parametrize("values", [{"temperature": "0.7"}, {"eos_token_id": ["2"]}, {"max_new_tokens": "9"}])
def test_a_quoted_number_is_blamed_on_its_file(values):
    _set("generation_config.json", **values)
    assert "generation_config.json" in _generate(status=1)
