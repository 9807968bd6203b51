"""A real `vllm serve`, a real model, and the OpenAI client."""

import asyncio
import functools
import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import openai
import pytest
import torch
import transformers
from serve import SERVED_BY_SPLITFUSE, vllm_serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_LAYERS = 30
NEW_TOKENS = 12
LEDGER = " ".join(f"On day {day} the ferry carried {day * 37 % 90} people." for day in range(1, 25))
CHATS = [
    [{"role": "user", "content": content}]
    for content in (
        f"{LEDGER} Describe these records in one sentence.",
        "What is the capital of France? Tell me about it.",
        "Explain gravity.",
        f"{LEDGER[:400]}... What kind of vehicle is this about, and what does it do?",
    )
]
SERVER = [
    MODEL,
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=1024",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=256",  # Less than the longest prompt.
    "--no-enable-prefix-caching",
    f"--kv-cache-memory-bytes={256 << 20}",
    "--worker-extension-cls=probe.Probe",
]
AS_INSTALLED = {"SPLITFUSE_VLLM": "force" if torch.cpu._is_amx_tile_supported() else ""}


async def stream(client, chat):
    """The tokens of one answer, and the length of its prompt."""
    chunks = await client.chat.completions.create(
        model=MODEL,
        messages=chat,
        temperature=0,
        max_tokens=NEW_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    tokens = []
    async for chunk in chunks:
        for choice in chunk.choices:
            tokens += getattr(choice, "token_ids", None) or []
    return tokens, chunk.usage.prompt_tokens


async def stream_all(url):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", http_client=direct) as client:
        return await asyncio.gather(*(stream(client, chat) for chat in CHATS))


def serve_chats(arguments, variables, log):
    """The answers, and the calls into splitfuse that the worker made for them."""
    with vllm_serve(SERVER + arguments, variables | {"VLLM_SERVER_DEV_MODE": "1"}, log) as url:
        answers = asyncio.run(stream_all(url))
        call = Request(f"{url}/collective_rpc", json.dumps({"method": "take_runs"}).encode())
        call.add_header("Content-Type", "application/json")
        with build_opener(ProxyHandler({})).open(call) as response:
            (runs,) = json.load(response)["results"]
    return answers, runs


@functools.cache
def answers_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    model.generation_config.eos_token_id = None
    answers = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        length = prompt["input_ids"].shape[1]
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
        answers.append((tokens[0, length:].tolist(), length))
    return answers


def test_concurrent_streams_get_the_tokens_of_transformers(tmp_path, has_stock_kernels):
    arguments = [] if has_stock_kernels else ['-cc.custom_ops=["none"]']
    answers, runs = serve_chats(arguments, AS_INSTALLED, tmp_path / "splitfuse.log")
    assert answers == answers_of_transformers()
    assert [len(tokens) for tokens, _ in answers] == [NEW_TOKENS] * len(CHATS)

    # Every token but each answer's last went through our kernels, in every layer.
    attended = sum(prompt_len + NEW_TOKENS - 1 for _, prompt_len in answers)
    assert sum(run["tokens"] for run in runs) == NUM_LAYERS * attended
    assert max(run["requests"] for run in runs) > 1
    assert (tmp_path / "splitfuse.log").read_text().count(SERVED_BY_SPLITFUSE) == 1


@pytest.mark.extended
@pytest.mark.stock_kernels
def test_the_stock_backend_gives_the_same_tokens(tmp_path):
    answers, runs = serve_chats([], {"SPLITFUSE_VLLM": "0"}, tmp_path / "stock.log")
    assert answers == answers_of_transformers()
    assert not runs


@pytest.mark.extended
def test_the_command_line_takes_the_plugins_cache_types(tmp_path):
    arguments = ["--kv-cache-dtype=splitfuse_k8v4", '-cc.custom_ops=["none"]']
    answers, runs = serve_chats(arguments, AS_INSTALLED, tmp_path / "server.log")
    assert {(run["cache"], run["values"]) for run in runs} == {("int8", "int4")}
    # Later tokens may part at a near tie.
    for (tokens, _), (expected, _) in zip(answers, answers_of_transformers(), strict=True):
        assert tokens[:2] == expected[:2]


def reinterpret(statement):
    """An edit that changes the metadata as it is made."""
    method = "    def batch_size(self)"
    return method, f"    def __post_init__(self):\n        {statement}\n\n{method}"


# Each changes vLLM's own backend to match, as a release would.
SOURCE_EDITS = {
    "has no mm_req_doc_ranges": {"**/*.py": ("mm_req_doc_ranges", "mm_spans")},
    "seq_lens or query_start_loc has a new meaning": {
        "v1/attention/backend.py": reinterpret(
            "self.seq_lens = self.seq_lens - self.query_start_loc.diff()"
        ),
        "v1/attention/backends/cpu_attn.py": (
            "= common_attn_metadata.seq_lens\n",
            "= common_attn_metadata.seq_lens + query_start_loc.diff().int()\n",
        ),
    },
    "wrong answer for causal attention": {
        "v1/attention/backend.py": reinterpret("self.causal = not self.causal"),
        "v1/attention/backends/cpu_attn.py": (
            "else common_attn_metadata.causal",
            "else not common_attn_metadata.causal",
        ),
    },
}


def edited_release(folder, edits):
    """A copy of the installed vLLM, made of links but for the files that change."""
    shutil.copytree(
        Path(find_spec("vllm").origin).parent, folder / "vllm", copy_function=os.symlink
    )
    for pattern, (old, new) in edits.items():
        paths = [path for path in (folder / "vllm").glob(pattern) if old in path.read_text()]
        assert paths
        for path in paths:
            source = path.read_text()
            path.unlink()
            path.write_text(source.replace(old, new))
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.mark.extended
@pytest.mark.stock_kernels
@pytest.mark.parametrize("cause", SOURCE_EDITS)
def test_a_release_with_other_metadata_is_handed_back(cause, tmp_path):
    variables = AS_INSTALLED | edited_release(tmp_path, SOURCE_EDITS[cause])
    answers, runs = serve_chats([], variables, tmp_path / "server.log")
    assert answers == answers_of_transformers()
    assert not runs
    log = (tmp_path / "server.log").read_text()
    (line,) = [line for line in log.splitlines() if "splitfuse " in line]
    assert "fails the start-up check" in line and cause in line
