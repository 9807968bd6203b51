"""`approximate=True` on real models at 8,000 tokens. Run it with -s to see the figures."""

import argparse
import inspect
from functools import lru_cache
from pydoc_data.topics import topics
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import splitfuse as sf
from skipping import assert_within_bounds
from splitfuse.transformers import PagedCache
from splitfuse.transformers.cache import CACHE_KEYWORD

LENGTH, DECODED = 8000, 64
NAMES = {
    "baker": "violet", "sailor": "thunder", "farmer": "marble", "doctor": "lantern",
    "pilot": "walnut", "teacher": "glacier", "painter": "copper", "hunter": "velvet",
    "dancer": "canyon", "lawyer": "pepper", "miner": "falcon", "nurse": "anchor",
    "poet": "cactus", "soldier": "honey", "tailor": "volcano", "singer": "bamboo",
    "butcher": "comet", "judge": "tulip", "priest": "dolphin", "driver": "maple",
}  # fmt: skip


@lru_cache(maxsize=1)
def load(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    options = {"dtype": torch.float32, "attn_implementation": "splitfuse"}
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    return model, AutoTokenizer.from_pretrained(name)


def opening(owner):
    """Each has words of its own. Models this small mix up twenty facts that read alike."""
    return f"\n\nThe {owner} is called {owner[::-1].title()}"


def text_of(kind, tokenizer):
    """Python's `argparse`, or its language reference with the names at even depths."""
    source = inspect.getsource(argparse) if kind == "code" else "\n".join(topics.values())
    ids = tokenizer.encode(source[: 10 * LENGTH], verbose=False)
    for index, (owner, word) in enumerate(NAMES.items() if kind == "prose" else ()):
        depth = (2 * index + 1) * LENGTH // (2 * len(NAMES))
        ids[depth:depth] = tokenizer.encode(f"{opening(owner)} {word}.\n\n")
    assert len(ids) >= LENGTH
    return ids[:LENGTH]


class Reader:
    """A model that has read a prompt."""

    def __init__(self, model, prompt, approximate):
        self.model, self.cache = model, PagedCache(model.config, approximate=approximate)
        self.read(prompt)

    @torch.inference_mode()
    def read(self, ids):
        given = {CACHE_KEYWORD: self.cache, "logits_to_keep": 1}
        return self.model(torch.tensor([ids]), **given).logits[0, -1]

    def decode(self, ids):
        """The log-probabilities after each token. The cache then forgets the tokens."""
        logits = torch.stack([self.read([token]) for token in ids])
        self.cache.crop(-len(ids))
        return logits.double().log_softmax(-1)

    def answers(self, question, answer):
        """Whether greedy decoding gives the answer. The words that matter are decoded too."""
        self.read(question[:-3])
        chosen = self.decode(question[-3:] + answer[:-1]).argmax(-1)[2:]
        self.cache.crop(3 - len(question))
        return chosen.tolist() == answer


class Readers(NamedTuple):
    name: str
    exact: Reader
    approximate: Reader
    ending: list[int]
    tokenizer: object


@pytest.fixture(scope="module", params=["135M-prose", "135M-code", "360M-prose", "360M-code"])
def readers(request):
    size, kind = request.param.split("-")
    model, tokenizer = load(size)
    ids = text_of(kind, tokenizer)
    both = (Reader(model, ids[:-DECODED], approximate) for approximate in (False, True))
    return Readers(request.param, *both, ids[-DECODED:], tokenizer)


def test_the_next_token_hardly_changes(readers):
    expected = readers.exact.decode(readers.ending)
    sf.reset_stats()
    found = readers.approximate.decode(readers.ending)
    divergence = (expected.exp() * (expected - found)).sum(-1).mean()
    agreement = (expected.argmax(-1) == found.argmax(-1)).sum()
    print(f"{readers.name}: KL {divergence:.2e}, same top token at {agreement} of {DECODED}")
    assert "sketch" in sf.stats()
    assert 0 < divergence < 2e-3


def test_planted_facts_are_found_whenever_exact_attention_finds_them(readers):
    if readers.name.endswith("code"):
        pytest.skip("the facts are in the prose")
    encode = readers.tokenizer.encode
    facts = {owner: (encode(opening(owner)), encode(f" {w}")) for owner, w in NAMES.items()}
    expected, found = (
        {owner for owner, fact in facts.items() if reader.answers(*fact)}
        for reader in (readers.exact, readers.approximate)
    )
    print(f"{readers.name}: exact attention finds {len(expected)}, and approximate {len(found)}")
    assert len(expected) >= len(NAMES) / 2, "too few to tell"
    assert found >= expected


def test_skipped_keys_hold_little_of_the_true_weight(readers):
    layers, ours = [], ALL_ATTENTION_FUNCTIONS["splitfuse"]

    def record(module, q, k, v, *args, **kwargs):
        layers.append([x[0].transpose(0, 1).contiguous() for x in (q, k, v)])
        return ours(module, q, k, v, *args, **kwargs)

    ALL_ATTENTION_FUNCTIONS["splitfuse"] = record
    try:
        readers.exact.decode(readers.ending[:1])
    finally:
        del ALL_ATTENTION_FUNCTIONS["splitfuse"]
    assert_within_bounds(layers)
