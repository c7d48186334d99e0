"""Checkpoint folders: the spellings that load, and the errors for those that do not."""

import json
import sys

import numpy as np
import pytest

pytest.importorskip("safetensors")

from support.checkpoints import RECORD, TINY, write_byte_tokenizer, write_checkpoint

from jaxdecode.demo import Model, Tokenizer

RECORDED = json.loads(RECORD.read_text())


def checkpoint(folder, name="llama3", **changes):
    return write_checkpoint(folder, TINY[name] | changes, RECORDED[name]["shapes"])


def test_old_and_new_config_spellings_agree(tmp_path):
    scaling = dict(TINY["llama3"]["rope_parameters"])
    old = {
        "llama3": {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling},
        "sequential_neox": {"rotary_emb_base": 50, "rotary_pct": 0.5, "rope_scaling": None},
    }
    for name, spelling in old.items():
        expected = Model.load(checkpoint(tmp_path, name)).config
        assert (
            Model.load(checkpoint(tmp_path, name, rope_parameters=None, **spelling)).config
            == expected
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type must be llama or gpt_neox, got 'gpt2'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope scaling must be .* got 'yarn'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope scaling must be .* got 'dynamic'"),
        ({"hidden_act": "relu"}, "hidden_act must be 'silu'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive integer, got 0"),
        ({"hidden_size": "32"}, "hidden_size must be a positive integer, got '32'"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"vocab_size": 41}, r"embed_tokens.weight the shape \(41, 32\), got \(40, 32\)"),
    ],
)
def test_an_unsupported_config_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        Model.load(checkpoint(tmp_path, **changes))


@pytest.mark.parametrize(
    ("filename", "load"),
    [
        ("config.json", Model.load),
        ("model.safetensors", Model.load),
        ("tokenizer.json", Tokenizer.load),
    ],
)
def test_a_damaged_or_missing_file_is_named(tmp_path, filename, load):
    path = checkpoint(tmp_path) / filename
    path.write_text("{ cut short")
    with pytest.raises(ValueError, match=filename):
        load(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"found no {filename} in the folder"):
        load(tmp_path)


def test_an_integer_dtype_is_refused(tmp_path):
    with pytest.raises(TypeError, match="dtype must be float32, bfloat16 or float16, got int8"):
        Model.load(tmp_path, dtype="int8")


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    checkpoint(tmp_path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"needs safetensors: pip install 'jaxdecode\[demo\]'"):
        Model.load(tmp_path)


TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}b{% endif %}"


@pytest.mark.parametrize("kept_as", ["string", "list", "file"])
def test_the_chat_template_is_found_wherever_it_is_kept(tmp_path, kept_as):
    settings = {"bos_token": {"content": "<s>"}}
    if kept_as == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    else:
        named = [{"name": "tools", "template": "c"}, {"name": "default", "template": TEMPLATE}]
        settings["chat_template"] = TEMPLATE if kept_as == "string" else named
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer.load(write_byte_tokenizer(tmp_path))
    a, b, bos = ord("a"), ord("b"), 256
    np.testing.assert_array_equal(tokenizer.encode(["a", "aa"]), [[-1, bos, a, b], [bos, a, a, b]])
    np.testing.assert_array_equal(tokenizer.encode("a", chat=False), [[a]])
    assert tokenizer.decode(tokenizer.encode(["é", "long"])[0]) == "éb"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('needs a system turn') }}", "needs a system turn"),
        ("{{ messages[0].content + 1 }}", "can only concatenate"),
    ],
)
def test_a_template_that_fails_says_why(tmp_path, template, reason):
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=f"^the model's chat template failed: {reason}"):
        Tokenizer.load(write_byte_tokenizer(tmp_path)).encode("a")


@pytest.mark.parametrize("prompts", [b"hi", [{"role": "user", "content": "hi"}]])
def test_prompts_that_are_not_strings_are_refused(tmp_path, prompts):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.raises(TypeError, match="prompts must be a string or a list of strings"):
        Tokenizer.load(write_byte_tokenizer(tmp_path)).encode(prompts)


def test_eos_ids_prefer_the_generation_config(tmp_path):
    assert Tokenizer.load(write_byte_tokenizer(tmp_path)).eos_id is None
    assert Tokenizer.load(checkpoint(tmp_path, eos_token_id=0)).eos_id == [0]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert Tokenizer.load(tmp_path).eos_id == [3, 4]


def test_saved_truncation_and_padding_leave_prompts_whole(tmp_path):
    path = write_byte_tokenizer(tmp_path) / "tokenizer.json"
    side = {"direction": "Right"}
    pad = {"pad_id": 257, "pad_type_id": 0, "pad_token": "</s>"}
    saved = {
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, **side},
        "padding": {"strategy": {"Fixed": 4}, **pad, **side},
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | saved))
    assert Tokenizer.load(tmp_path).encode("abc").tolist() == [list(b"abc")]
