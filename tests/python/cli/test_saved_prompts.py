"""`splitfuse generate --cache`, and its formats, on tiny models with GPT-2's tokenizer."""

import errno
import sys
from functools import cache

import pytest
import torch
import transformers

from splitfuse._formats import FORMATS
from splitfuse._models import load
from splitfuse.cli import main
from splitfuse.transformers import PagedCache

TEXT = "one two three four five six seven eight nine ten"  # A token each.
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.5}
MODELS = {
    "plain": ("llama", {}),
    "retrained": ("llama", {"initializer_range": 0.4}),
    "deeper": ("llama", {"num_hidden_layers": 3}),
    "recurrent": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}
load_once = cache(load)  # Loading the tokenizer would take most of the time.


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")

    @cache
    def folder(name):
        family, options = MODELS[name]
        torch.manual_seed(0)
        options = SIZES | {"vocab_size": len(tokenizer), "eos_token_id": None} | options
        config = transformers.AutoConfig.for_model(family, **options)
        path = tmp_path_factory.mktemp(name)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        tokenizer.save_pretrained(path)
        return path

    return folder


@pytest.fixture
def generate(models, monkeypatch, capsys):
    monkeypatch.setattr("splitfuse.cli.models.load", load_once)

    def run(prompt, *args, model="plain"):
        args = ("generate", prompt, "-n", 5, "-m", models(model), *args)
        monkeypatch.setattr(sys, "argv", ["splitfuse", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.kv"


def test_every_format_is_an_option(generate):
    message = generate(TEXT, "--value-dtype", "int2")[2]
    assert all(name in message for name in FORMATS)


def test_a_saved_prompt_is_reused_and_extended(generate, path):
    def check(prompt, *notes):
        status, out, err = generate(prompt, "--cache", path)
        assert (status, out) == generate(prompt)[:2]
        assert [note for note in notes if note not in err] == []
        return PagedCache.load(path).get_seq_length()

    assert check(TEXT, "reading 10 prompt", "Saved 9 tokens") == 9
    written = path.stat().st_ino
    assert check(TEXT, "Reusing 9 of the 9", "reading 1 prompt") == 9
    assert check("one two three", "Reusing 2 of the 9") == 9
    assert check("one hen and a fox", "Reusing 1 of the 9", "holds another prompt") == 9
    assert path.stat().st_ino == written
    assert check(f"{TEXT} and more", "Reusing 9 of the 9", "reading 3 prompt") == 11
    assert check(f"{TEXT} or a few less", "Reusing 10 of the 11") == 13


def test_a_model_that_cannot_go_back_starts_again(generate, path):
    generate(TEXT, "--cache", path, model="recurrent")
    for ending, note in [(" and more", "Reusing 9"), (" or less", "cannot go back to token 10")]:
        status, out, err = generate(TEXT + ending, "--cache", path, model="recurrent")
        assert (status, out) == generate(TEXT + ending, model="recurrent")[:2]
        assert note in err


def test_a_file_of_something_else_is_refused_and_kept(generate, path):
    formats = ("--kv-dtype", "float8_e4m3fn", "--value-dtype", "int4")
    status, _, err = generate(TEXT, "--cache", path, *formats)
    assert status == 0
    assert "float8_e4m3fn/int4 cache" in err
    held = PagedCache.load(path).layers[0].pages.cache
    assert (held.dtype, held.value_dtype) == ("float8_e4m3fn", "int4")

    before = path.read_bytes()
    for args, model, cause in [
        ((), "plain", "holds a cache of float8_e4m3fn/int4, not float32"),
        (formats, "retrained", "other weights"),
        (formats, "deeper", "num_hidden_layers is 2, but this model's is 3"),
        (("--ranks", 2), "plain", "--cache needs a single rank"),
        (("--compare",), "plain", "does not go with --cache"),
    ]:
        assert cause in generate(TEXT, "--cache", path, *args, model=model)[0]
    assert path.read_bytes() == before
    path.write_text("My only copy of the notes.")
    assert "no safetensors file" in generate(TEXT, "--cache", path)[0]
    assert path.read_text() == "My only copy of the notes."
    assert "in an existing folder" in generate(TEXT, "--cache", path / "below")[0]


def test_a_full_disk_still_gives_the_answer(generate, path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(PagedCache, "save", refuse)
    message, out, _ = generate(TEXT, "--cache", path)
    assert message.endswith("prompt.kv: No space left on device")
    assert out == generate(TEXT)[1]


def test_approximate_is_kept_in_the_file_and_needs_one_rank(generate, path):
    status, out, err = generate(TEXT, "--approximate", "--cache", path)
    assert (status, out) == generate(TEXT, "--approximate")[:2]
    assert "float32 cache, approximate" in err
    assert PagedCache.load(path).layers[0].pages.cache.has_sketch
    assert "Reusing 9" in generate(TEXT, "--approximate", "--cache", path)[2]
    assert "was made with --approximate" in generate(TEXT, "--cache", path)[0]
    assert "--approximate needs a single rank" in generate(TEXT, "--approximate", "--ranks", 2)[0]
