"""The example server against a dense float64 model that takes one whole request at a time."""

import importlib
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

EXAMPLE = Path(__file__).parents[3] / "examples" / "pangu"


@pytest.fixture(scope="module")
def serve():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        return importlib.import_module("serve")


def normalise(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def with_rope(x, rope_dim):
    exponents = torch.arange(0, rope_dim, 2, dtype=torch.float64) / rope_dim
    angles = torch.arange(len(x))[:, None, None] / 10_000**exponents
    even, odd = x[..., 0:rope_dim:2], x[..., 1:rope_dim:2]
    result = x.clone()
    result[..., 0:rope_dim:2] = even * angles.cos() - odd * angles.sin()
    result[..., 1:rope_dim:2] = even * angles.sin() + odd * angles.cos()
    return result


def dense_logits(decoder, tokens):
    config, length = decoder.config, len(tokens)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    x = decoder.embedding[tokens].double()
    for index, layer in enumerate(decoder.layers):
        w = {name: weight.double() for name, weight in vars(layer).items()}
        h = normalise(x)
        q = with_rope((h @ w["q"]).view(length, -1, config.head_dim), config.rope_dim)
        k = with_rope(normalise((h @ w["k"]).view(length, -1, config.head_dim)), config.rope_dim)
        v = (h @ w["v"]).view(length, -1, config.value_dim)
        group = config.num_q_heads // config.num_kv_heads
        k = torch.cat([w["sink_keys"], k]).repeat_interleave(group, 1)
        v = torch.cat([w["sink_values"], v]).repeat_interleave(group, 1)
        visible = (distance >= 0) & (distance < (length if index % 2 else config.window))
        visible = pad(visible, (config.num_sinks, 0), value=True)
        scores = torch.einsum("qhd,khd->hqk", q, k) / config.head_dim**0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        x = x + torch.einsum("hqk,khd->qhd", weights, v).flatten(1) @ w["o"]

        inputs = pad(normalise(x).T, (config.conv_width - 1, 0))
        h = conv1d(inputs, w["conv"].T[:, None], groups=config.hidden_size).T
        x = x + (silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    return normalise(x) @ decoder.head.double()


def run_schedule(serve, seed):
    """Serves a few requests with a random budget, order, drafts and preemptions at each step."""
    rng = random.Random(seed)
    # So few tokens that random drafts are often right.
    config = serve.Config(vocab_size=3, num_layers=2 + seed % 2, conv_width=rng.choice([2, 3, 4]))

    def drafter(_tokens):
        count, is_chain = rng.randint(0, serve.MAX_DRAFTS), rng.random() < 0.5
        parents = [n - 1 if is_chain else rng.randint(-1, n - 1) for n in range(count)]
        return [(rng.randrange(3), parent) for parent in parents]

    page_size = rng.choice([1, 2, 5, 16])
    server = serve.Server(config, rng.randint(80, 130) // page_size, page_size, drafter)
    server.decoder.states.fill_(torch.nan)
    shared = rng.choices(range(3), k=34)
    prompts = [
        shared[: rng.choice([0, 17, 34])] + rng.choices(range(3), k=rng.randint(1, 12))
        for _ in range(5)
    ]
    requests = [serve.Request(list(prompt), len(prompt) + rng.randint(1, 14)) for prompt in prompts]
    server.waiting.extend(requests)
    while server.waiting or server.running:
        server.token_budget = rng.choice([1, 2, 7, 16, 40])
        rng.shuffle(server.running)
        if server.running and rng.random() < 0.1:
            server.preempt(server.running[0])
        server.step()

    assert server.sequences.num_free_pages == server.sequences.num_pages
    for prompt, request in zip(prompts, requests, strict=True):
        assert len(request.tokens) == request.final_length
        expected = dense_logits(server.decoder, request.tokens[:-1])
        positions = list(request.logits)
        assert set(range(len(prompt) - 1, len(expected))) <= set(positions)
        logits = torch.stack(list(request.logits.values())).double()
        torch.testing.assert_close(logits, expected[positions], rtol=0, atol=2e-4)
        assert request.tokens[len(prompt) :] == expected[len(prompt) - 1 :].argmax(-1).tolist()
    return server.counts


def test_logits_equal_the_dense_model_under_any_schedule(serve):
    counts = sum((run_schedule(serve, seed) for seed in range(12)), Counter())
    for event in ["tokens found in the cache", "preemptions", "drafts accepted", "drafts moved"]:
        assert counts[event] > 10
    assert counts["drafts"] > 2 * counts["drafts accepted"]


def test_the_example_runs(serve, capsys):
    serve.main()
    *answers, summary = capsys.readouterr().out.splitlines()
    assert [len(answer.split("->")[1].split()) for answer in answers] == [40] * 6
    assert "preemptions" in summary
