"""`splitfuse bench` as a user runs it."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from transformers import DeepseekV3Config, GPT2Config, LlamaConfig
from typer.testing import CliRunner

import splitfuse as sf
from splitfuse.bench import activations, machine_report
from splitfuse.bench.case import Case, requests
from splitfuse.bench.inputs import make_inputs
from splitfuse.bench.models import attention_shape, measure_model
from splitfuse.cli.app import app
from splitfuse.cli.generate import DEFAULT_MODEL

SMALL = "--requests 8:40,2x1:70 --q-heads 4 --kv-heads 2 --head-dim 32 --rounds 2 --rotate 1"


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    sf.set_num_threads(0)


def bench(words, *paths):
    arguments = ["bench", *words.split(), *map(str, paths)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_saved_run_gives_the_same_tables_and_a_chart(tmp_path):
    saved, chart = tmp_path / "run.json", tmp_path / "chart.svg"
    run = bench(f"{SMALL} --peers sdpa --details --json", saved)
    assert "(8, 40) + 2 x (1, 70), 4/2 heads of 32" in run.stdout
    assert "custom: " in run.stderr
    (result,) = json.loads(saved.read_text())["results"]
    assert len(result["peers"]["sdpa"]["seconds"]) == len(result["limit_seconds"]) == 2

    assert bench("--details --load", saved).stdout == run.stdout
    markdown = bench("--markdown --load", saved, "--chart", chart).stdout
    assert "| Workload | splitfuse | sdpa | Over fastest peer | Limit | Of limit |" in markdown
    assert ">custom<" in chart.read_text()


def test_a_report_checks_and_times_every_instruction_set(tmp_path):
    before = sf.isa()
    bench(f"{SMALL} --peers sdpa --report", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    for isa in sf.supported_isas():
        assert f"| {isa} | all 30 right |" in text
    assert f"## {before}\n" in text and "x) |" in text
    assert sf.isa() == before


def test_a_report_names_wrong_numbers_and_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_report, "CHECKS", {"strict": Case(requests(1, 1, 64))})
    monkeypatch.setattr(Case, "promised_error", 1e-9)
    with pytest.raises(ValueError, match="portable did not pass"):
        bench(f"{SMALL} --report", tmp_path / "report.md")
    assert "| portable | WRONG: strict (error " in (tmp_path / "report.md").read_text()


def test_a_missing_peer_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zentorch", None)
    assert "zentorch is not installed" in bench(f"{SMALL} --peers zentorch").stdout


def test_list_shows_shapes_and_targets():
    assert bench("--list verify").stdout.split("\n") == [
        "verify",
        "    16 x (4, 4096), 32/8 heads of 128, bfloat16, HND pages of 128",
        "    target: 2x the fastest peer; 60% of the limit",
        "",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("decoding", "no workload 'decoding'"),
        ("tiny --peers sdpa,flash", "no peer 'flash'"),
        ("--requests 16x4096", "cannot read the requests '16x4096'"),
        ("--requests 99999x1:9999999 --peers none", "GiB of memory"),
        ("--requests 9:8", "9 new tokens and 8 keys"),
        ("tiny --kv-heads 2", r"q_heads \(9\) must be a multiple of kv_heads \(2\)"),
        ("--sweep cliffs --head-dim 64", "--head-dim does not apply"),
        ("--sweep scaling --model gpt2", "--model does not apply"),
        ("tiny --chart chart.txt", "must end in .svg"),
        ("tiny --chart chart.svg --peers none", "none would run"),
        ("tiny --json missing/run.json", "existing folder"),
        ("tiny --load other.json", "only the output options"),
        ("--load other.json", "not a report"),
    ],
)
def test_bad_options_are_refused_before_the_run(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[1]")
    with pytest.raises(ValueError, match=message):
        bench(words)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LlamaConfig(num_attention_heads=8, num_key_value_heads=2, head_dim=48), (8, 2, 48, None)),
        (GPT2Config(), (12, 12, 64, None)),
        (DeepseekV3Config(), (128, 1, 576, 512)),
    ],
)
def test_a_model_gives_its_shape(config, expected, tmp_path):
    config.save_pretrained(tmp_path)
    shape = attention_shape(str(tmp_path))
    assert tuple(shape[key] for key in ("q_heads", "kv_heads", "head_dim", "value_dim")) == expected


def test_the_model_workload_judges_both_phases_on_both_caches():
    results = measure_model(DEFAULT_MODEL, 1, lambda _: None, prompt_length=8, new_tokens=2)
    assert [(each.name, each.verdicts[0].target) for each in results] == [
        ("model/prefill-float32", "1.05x stock"),
        ("model/decode-float32", "1.4x stock"),
        ("model/prefill-bfloat16", "1.2x stock"),
        ("model/decode-bfloat16", "1.6x stock"),
    ]


def test_the_heads_of_a_model_fill_any_shape(monkeypatch):
    monkeypatch.setattr(activations, "_TEXT_TOKENS", 16)
    case = Case(requests(2, 3, 20), 10, 2, 96, 80, "float32", values="heads", model=DEFAULT_MODEL)
    made = make_inputs(case)
    assert (made.q.shape, made.k.shape, made.v.shape) == ((6, 10, 96), (40, 2, 96), (40, 2, 80))
    # The second head starts with the third of four, from 90. Its last queries are a token older.
    q, k, v = activations.capture_layers(DEFAULT_MODEL, 16)[18]
    assert torch.equal(made.k[16:20, 1, :64], k[:4, 2])
    assert torch.equal(made.v[:16, 1, :64], v[:, 2])
    assert torch.equal(made.q[2, 5:, :64], torch.cat([q[3, 6:], q[2, 6:8]]))


def test_captured_values_have_the_outliers_that_normal_ones_lack():
    normal = Case(requests(2, 3, 16), model=DEFAULT_MODEL, **attention_shape(DEFAULT_MODEL))
    expected, captured = make_inputs(normal), make_inputs(replace(normal, values="captured"))
    assert (captured.q.shape, captured.k.shape) == (expected.q.shape, expected.k.shape)
    assert captured.k.abs().max() > 2 * expected.k.abs().max()
