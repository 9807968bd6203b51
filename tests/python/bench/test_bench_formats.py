"""`splitfuse bench formats` and `bench approximations` as a user runs them."""

import json
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from typer.testing import CliRunner

from splitfuse.cli.app import app
from splitfuse.transformers import PagedCache
from splitfuse.transformers.cache import CACHE_KEYWORD


def bench(words, *paths):
    arguments = ["bench", *words.split(), *map(str, paths)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@torch.no_grad()
def test_a_model_gets_a_table_and_a_chart(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_positions": 40, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    model.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(tmp_path)
    saved, chart = tmp_path / "run.json", tmp_path / "chart.svg"
    options = f"formats --rounds 2 --threads {torch.get_num_threads()} --json"
    run = bench(options, saved, "--model", tmp_path, "--chart", chart)

    report = json.loads(saved.read_text())
    results = {each["name"]: each for each in report["results"]}
    assert report["tokens"] == 30  # The rest of the context is for the timed steps.
    assert set(report["skipped"]) == {"q8_0", "q4_0"}
    assert "size 16, but q4_0 needs a multiple of 32" in run.stdout
    rows = 2 * 2  # Layers and heads.
    assert results["float32"]["bytes_per_token"] == rows * 2 * 64
    assert results["int8/int4"]["bytes_per_token"] == rows * (16 + 4 + 8 + 4)
    assert all(len(each["decode_seconds"]) == 2 for each in results.values())

    ids = torch.tensor([tokenizer.encode("\n".join(topics.values())[:999])[:30]])
    exact, coarse = (
        model(ids, **{CACHE_KEYWORD: PagedCache(model.config, name)}).logits[0].log_softmax(-1)
        for name in ("float32", "int4")
    )
    expected = torch.nn.functional.kl_div(coarse, exact, reduction="batchmean", log_target=True)
    assert results["int4"]["kl_divergence"] == pytest.approx(expected.item(), rel=0.1)
    assert 0 == results["float32"]["kl_divergence"] < results["int8"]["kl_divergence"] < expected

    assert ">int8/int4<" in chart.read_text()
    assert bench("formats --load", saved).stdout == run.stdout
    assert "| Keys/values | Bytes per token |" in bench("formats --markdown --load", saved).stdout


@pytest.mark.parametrize("first_layer", ["full_attention", "conv"])
@torch.no_grad()
def test_approximations_are_measured_on_decoded_tokens(first_layer, tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Lfm2Config(**sizes, layer_types=[first_layer, "full_attention"])
    model = transformers.Lfm2ForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "q_layernorm" in name:
            weight *= 4  # Peaked attention.
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    saved, chart = tmp_path / "run.json", tmp_path / "chart.svg"
    options = f"approximations --tokens 2200 --rounds 2 --threads {torch.get_num_threads()} --json"
    run = bench(options, saved, "--model", tmp_path, "--chart", chart)

    results = {each["name"]: each for each in json.loads(saved.read_text())["results"]}
    exact, little, much = (results[name] for name in ("exact", "skip 0.005", "skip 0.1"))
    assert 0 == exact["kl_divergence"] < little["kl_divergence"] < much["kl_divergence"]
    assert exact["bytes_read"] > little["bytes_read"] > much["bytes_read"]
    assert all(len(each["prefill_seconds"]) == 2 for each in results.values())

    ids = torch.tensor([tokenizer.encode("\n".join(topics.values())[:20000])[:2200]])
    model.set_attn_implementation("splitfuse")

    def decoded(approximate):
        given = {CACHE_KEYWORD: PagedCache(config, approximate=approximate), "logits_to_keep": 1}
        steps = [model(part, **given).logits[0] for part in ids.split([2136, *[1] * 64], 1)]
        return torch.cat(steps[1:]).double().log_softmax(-1)

    expected = torch.nn.functional.kl_div(
        decoded(True), decoded(False), reduction="batchmean", log_target=True
    )
    assert results["both"]["kl_divergence"] == pytest.approx(expected.item(), rel=0.01)
    assert ">skip 0.05<" in chart.read_text()
    assert bench("approximations --load", saved).stdout == run.stdout
    with pytest.raises(ValueError, match="not a report of splitfuse bench formats"):
        bench("formats --load", saved)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("formats decode", "formats runs alone"),
        ("formats --kv-dtype int8", "formats runs alone"),
        ("formats --formats int8,int8/int2", "--formats is int2, but must be one of"),
        ("formats --formats int8/", "--formats is empty"),
        ("formats --tokens 9 --load run.json", "--load shows a saved run"),
        ("decode --tokens 9", "--tokens applies only to `bench formats`"),
        ("approximations --formats int8", "--formats applies only to `bench formats`"),
        ("approximations decode", "approximations runs alone"),
    ],
)
def test_mistakes_are_named(words, cause):
    with pytest.raises(ValueError, match=cause):
        bench(words)
