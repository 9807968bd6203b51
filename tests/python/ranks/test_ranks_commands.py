import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from rank_support import PATIENCE, environment, torchrun

pytest.importorskip("transformers")
pytest.importorskip("typer")
import psutil

from splitfuse.bench import rank_costs, ranks
from splitfuse.bench.tables import parts_to_markdown

SPLITFUSE = [sys.executable, "-m", "splitfuse"]
GENERATE = ["generate", "--raw", "-n", "4"]
PROMPT = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,"
ANSWER = " 12,\n"


def splitfuse(*arguments, text=None, **variables):
    return subprocess.run(
        [*SPLITFUSE, *arguments],
        input=text,
        env=environment() | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@contextmanager
def two_ranks():
    """The launcher and its ranks, which are still starting."""
    command = [*SPLITFUSE, *GENERATE, "--ranks", "2", PROMPT]
    with subprocess.Popen(
        command, env=environment(), stderr=subprocess.PIPE, text=True
    ) as launcher:
        try:
            while True:
                children = psutil.Process(launcher.pid).children()
                if len(children) == 2 and all(child.num_threads() > 1 for child in children):
                    break
                assert launcher.poll() is None
                time.sleep(0.02)
            yield launcher, children
        finally:
            launcher.kill()


def test_generate_starts_its_own_ranks():
    result = splitfuse(*GENERATE, "--ranks", "2", "--file", "-", text=PROMPT)
    assert (result.returncode, result.stdout) == (0, ANSWER), result.stderr
    assert "rank 0 of 2 holds 19 of 37 cached tokens" in result.stderr
    assert result.stderr.count("Loading Hugging") == 1


def test_generate_runs_under_torchrun():
    assert torchrun(2, "-m", "--", "splitfuse", *GENERATE, PROMPT) == ANSWER


def test_ctrl_c_ends_all_ranks_in_silence():
    with two_ranks() as (launcher, children):
        launcher.send_signal(signal.SIGINT)
        errors = launcher.communicate(timeout=PATIENCE)[1]
        assert (launcher.returncode, errors.strip()) == (130, "")
        assert not any(child.is_running() for child in children)


def test_the_ranks_do_not_outlive_a_killed_launcher():
    with two_ranks() as (launcher, _):
        launcher.kill()
        assert launcher.communicate(timeout=PATIENCE)[1] == ""  # Read until the ranks close it.


def test_a_killed_rank_ends_the_command_with_one_line():
    with two_ranks() as (launcher, children):
        max(children, key=lambda child: (child.create_time(), child.pid)).kill()
        errors = launcher.communicate(timeout=PATIENCE)[1]
        assert launcher.returncode == 1
        assert errors == "splitfuse: rank 1 was ended by signal 9 (Killed)\n"
        assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["generate", "hi", "--ranks", "2", "--compare"], {}, "--compare needs a single rank"),
        (["generate", "hi", "--ranks", "2", "--timeout", "0"], {}, "--timeout is 0"),
        (
            ["generate", "hi", "--ranks", "3"],
            {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"},
            "--ranks is 3, but torchrun started 2",
        ),
        (["bench", "--ranks", "2", "--window", "8"], {}, "--ranks takes only"),
    ],
)
def test_options_that_do_not_fit_ranks_are_named(arguments, variables, cause):
    result = splitfuse(*arguments, **variables)
    assert result.returncode == 1
    assert result.stderr.startswith(f"splitfuse: {cause}")


def test_the_benchmark_sends_no_more_than_its_model_says(tmp_path):
    run = ranks.measure(2, rounds=1, shrink=8)
    for name, measured in run.workloads.items():
        request = run.request(name)
        least = 0.8 * 2 * rank_costs.bytes_sent(request, 2)
        checks = 4 * 1024  # Each rank agrees on the plan and on the run.
        assert least <= measured["bytes_sent"] <= 2 * rank_costs.bytes_sent(request, 2) + checks
    chunk = run.request("chunk")
    assert run.workloads["chunk"]["bytes_sent"] < 2 * rank_costs.bytes_all_gathered(chunk, 2)

    text = parts_to_markdown(ranks.describe(run))
    assert "| prefill (2048, 2048) |" in text
    assert "A projection, not a measurement" in text
    run.save(tmp_path / "run.json")
    assert ranks.Run(**json.loads((tmp_path / "run.json").read_text())) == run
