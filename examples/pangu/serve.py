"""Serves the decoder of model.py with continuous batching, chunked prefill, drafts and preemption.

Run it with `python examples/pangu/serve.py`.
"""

import random
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from model import Config, Decoder

import splitfuse as sf

MAX_DRAFTS = 4

# From the tokens so far to a tree of (token, parent). A parent is the index of an earlier draft,
# or -1 for the last real token.
Drafter = Callable[[list[int]], list[tuple[int, int]]]


def draft_by_lookup(tokens: list[int]) -> list[tuple[int, int]]:
    """Two branches: the two tokens that followed each of the last token's latest occurrences."""
    earlier = [index for index, token in enumerate(tokens[:-2]) if token == tokens[-1]]
    drafts: list[tuple[int, int]] = []
    for index in earlier[-2:]:
        drafts += [(tokens[index + 1], -1), (tokens[index + 2], len(drafts))]
    return drafts


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then what was generated.
    final_length: int
    id: int = -1
    logits: dict[int, torch.Tensor] = field(default_factory=dict)  # By position.


@dataclass
class Chunk:
    """One request's part of a step: known tokens from position `start`, then any drafts."""

    request: Request
    start: int
    tokens: list[int]
    parents: list[int]
    num_known: int


class Server:
    def __init__(
        self, config: Config, num_pages: int, page_size: int, drafter: Drafter = draft_by_lookup
    ) -> None:
        self.max_requests = 4
        self.token_budget = 32
        self.buckets = sf.bucket_sizes(self.token_budget)
        self.drafter = drafter

        history = config.conv_width - 1
        num_state_rows = self.max_requests * 2 * (history + MAX_DRAFTS + 1) + num_pages * history
        self.decoder = Decoder(config, num_pages, page_size, num_state_rows)
        self.sequences = sf.Sequences(
            num_pages,
            page_size,
            max_rollback=MAX_DRAFTS,
            conv_width=config.conv_width,
            num_state_rows=num_state_rows,
            state_interval=page_size,
        )
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counts: Counter[str] = Counter()

    def step(self) -> None:
        self._admit()
        chunks, step = self._schedule()
        tokens = [token for chunk in chunks for token in chunk.tokens]
        size = sf.bucket_for(len(tokens), self.buckets) or len(tokens)
        padded_tokens = torch.tensor(tokens + [0] * (size - len(tokens)))
        logits = self.decoder.forward(padded_tokens, step.padded(size, self.max_requests))

        parts = logits[: len(tokens)].split([len(chunk.tokens) for chunk in chunks])
        last_tokens = [self._verify(chunk, part) for chunk, part in zip(chunks, parts, strict=True)]
        copies = self.sequences.accept([chunk.request.id for chunk in chunks], last_tokens)
        self.decoder.copy_slots(copies)
        for chunk in chunks:
            self._settle(chunk)
        self.counts.update({"steps": 1, "drafts moved": len(copies.sources)})

    def preempt(self, request: Request) -> None:
        """Takes a request's pages. It resumes from whatever is left of its prefix."""
        self.running.remove(request)
        self.sequences.free(request.id)
        self.waiting.appendleft(request)
        self.counts["preemptions"] += 1

    def _admit(self) -> None:
        if self.waiting and len(self.running) < self.max_requests and self.sequences.num_free_pages:
            request = self.waiting.popleft()
            request.id = self.sequences.add(request.tokens)
            self.running.append(request)
            self.counts["tokens found in the cache"] += self.sequences.length(request.id)

    def _schedule(self) -> tuple[list[Chunk], sf.Step]:
        """The oldest requests share the token budget, and the youngest give up their pages."""
        while True:
            chunks: list[Chunk] = []
            budget = self.token_budget
            for request in self.running:
                if budget > 0:
                    chunks.append(self._next_chunk(request, budget))
                    budget -= len(chunks[-1].tokens)
            try:
                return chunks, self.sequences.extend(
                    [chunk.request.id for chunk in chunks],
                    [len(chunk.tokens) for chunk in chunks],
                    [parent for chunk in chunks for parent in chunk.parents],
                )
            except sf.OutOfPages:
                if len(self.running) == 1:
                    raise
                self.preempt(self.running[-1])

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        start = self.sequences.length(request.id)
        known = request.tokens[start : start + budget]
        chunk = Chunk(request, start, known, list(range(-1, len(known) - 1)), len(known))
        if start + 1 == len(request.tokens):
            room = min(MAX_DRAFTS, budget - 1, request.final_length - len(request.tokens) - 1)
            for token, parent in self.drafter(request.tokens)[:room]:
                chunk.tokens.append(token)
                chunk.parents.append(parent + 1)
        return chunk

    def _verify(self, chunk: Chunk, logits: torch.Tensor) -> int:
        """Samples greedily for as long as a draft agrees. Returns the last row to keep."""
        request = chunk.request
        request.logits.update(enumerate(logits[: chunk.num_known], chunk.start))
        row = chunk.num_known - 1
        if chunk.start + chunk.num_known < len(request.tokens):
            return row
        self.counts["drafts"] += len(chunk.tokens) - chunk.num_known
        children = {
            edge: row for row, edge in enumerate(zip(chunk.parents, chunk.tokens, strict=True))
        }
        while True:
            request.tokens.append(int(logits[row].argmax()))
            if (row, request.tokens[-1]) not in children:
                return row
            row = children[row, request.tokens[-1]]
            request.logits[len(request.tokens) - 1] = logits[row]
            self.counts["drafts accepted"] += 1

    def _settle(self, chunk: Chunk) -> None:
        """Offers newly filled pages to other requests, and ends the request if it is complete."""
        request, page_size = chunk.request, self.sequences.page_size
        length = self.sequences.length(request.id)
        if length // page_size > chunk.start // page_size:
            self.sequences.keep_prefix(request.id, request.tokens[:length])
        if len(request.tokens) == request.final_length:
            self.running.remove(request)
            self.sequences.free(request.id)


def main() -> None:
    config = Config()
    rng = random.Random(0)
    system_prompt = rng.choices(range(config.vocab_size), k=40)
    prompts = [system_prompt + rng.choices(range(config.vocab_size), k=n) for n in range(3, 30, 5)]
    requests = [Request(list(prompt), len(prompt) + 40) for prompt in prompts]

    server = Server(config, num_pages=24, page_size=8)
    server.waiting.extend(requests)
    while server.waiting or server.running:
        server.step()

    for prompt, request in zip(prompts, requests, strict=True):
        print(f"{len(prompt)} tokens ->", *request.tokens[len(prompt) :])
    print(", ".join(f"{count} {name}" for name, count in server.counts.items()))


if __name__ == "__main__":
    main()
