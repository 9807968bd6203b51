"""The `splitfuse` command, in this process where that saves importing PyTorch again."""

import signal
import subprocess
import sys

import pytest

import splitfuse as sf
from splitfuse.cli import main

COMMAND = [sys.executable, "-m", "splitfuse"]
QUESTION = "What is the capital of France?"


@pytest.fixture
def splitfuse(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["splitfuse", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_info(splitfuse):
    status, out, _ = splitfuse("info")
    assert status == 0
    facts = {line[:12].strip(): line[12:] for line in out.splitlines()}
    assert facts["Kernels"].split()[0] == sf.isa()
    assert facts["Threads"].split()[0] == str(sf.num_threads())
    assert facts["CPU"]
    assert facts["NUMA nodes"]


@pytest.mark.parametrize(
    ("args", "status"), [(["info"], 0), (["--help"], 0), (["generate", "-f", "missing.txt"], 1)]
)
def test_quick_answers_do_not_import_torch(args, status):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *args]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_llama_plugin_names_a_file_that_steps_aside_without_ggml():
    path = subprocess.check_output([*COMMAND, "llama-plugin"], text=True).strip()
    program = f"import ctypes; print(ctypes.CDLL({path!r}).ggml_backend_init())"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "0\n"
    assert result.stderr == (
        "splitfuse: leaving attention to ggml: this program does not export ggml_version\n"
    )


def test_compare_gives_the_same_answer_twice(splitfuse):
    status, out, err = splitfuse("generate", QUESTION, "--compare", "-n", 8)
    stock, ours = out.splitlines()
    assert status == 0
    assert "Paris" in ours
    assert ours == stock
    assert err.count("tokens/s") == 4
    assert "The answers are the same." in err


def test_a_file_and_an_int8_cache(splitfuse, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("My dog is called Biscuit.\r\n", encoding="utf-16")
    status, out, err = splitfuse(
        "generate", "What is my dog called?", "-f", notes, "--kv-dtype", "int8", "-n", 12
    )
    assert status == 0
    assert "Biscuit" in out
    assert "int8 cache" in err


def test_generation_stops_at_the_end_of_the_context(splitfuse, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_positions=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path)
    answers = []
    for seed in (1, 1, 2):
        status, out, err = splitfuse(
            "generate", "one two three", "-m", tmp_path, "--temperature", 1, "--seed", seed
        )
        assert status == 0
        assert "(5 new tokens)" in err
        assert "Stopped early" in err
        answers.append(out)
    assert answers[0] == answers[1] != answers[2]

    message, _, _ = splitfuse("generate", "one" + " two" * 7, "-m", tmp_path)
    assert "too long: it has 8 tokens" in message
    message, _, _ = splitfuse("generate", "two " * 100_000, "-m", tmp_path)
    assert "too long: it has over" in message


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["-f", "missing.txt"], "cannot read missing.txt: No such file or directory"),
        (["Hi", "-m", "./missing/model"], "model ./missing/model: there is no such folder"),
        (["Hi", "--temperature", "nan"], "--temperature is nan"),
        (["Hi", "-m", "."], "the folder has no config.json"),
    ],
)
def test_mistakes_get_one_line(splitfuse, monkeypatch, tmp_path, args, cause):
    monkeypatch.chdir(tmp_path)
    message, out, _ = splitfuse("generate", *args)
    assert cause in message
    assert "\n" not in message
    assert not out


@pytest.mark.parametrize(("module", "extra"), [("typer", "cli"), ("transformers", "transformers")])
def test_a_missing_extra_says_what_to_install(splitfuse, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    message, _, _ = splitfuse("generate", "Hi")
    assert message.endswith(f"pip install 'splitfuse[{extra}]'")


def test_ctrl_c_while_text_streams():
    with subprocess.Popen(
        [*COMMAND, "generate", "--raw", "1, 2, 3, 4, 5, 6,", "-n", "5000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 128 + signal.SIGINT
    assert b"Traceback" not in err
