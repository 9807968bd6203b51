"""`generate --cache`: a file with a prompt's keys and values, and with what they were made from."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import PreTrainedModel

from splitfuse._formats import describe_pair
from splitfuse.transformers import PagedCache
from splitfuse.transformers.cache import CACHE_KEYWORD
from splitfuse.transformers.timing import time_generation

_SAMPLES_PER_TENSOR = 1024


class SavedPrompt:
    """The file holds all of a prompt but its last token, from which a run gets its first logits.

    The run that writes the file takes that token apart too, so its bits are those of later runs.
    """

    def __init__(
        self,
        path: Path,
        model: PreTrainedModel,
        empty_cache: PagedCache,
        formats: tuple[str, str],
        note: Callable[[str], None],
    ) -> None:
        self._path, self._model, self._note = path, model, note
        self._origin = {"weights": _fingerprint(model), "formats": describe_pair(*formats)}
        self._tokens: list[int] = []  # Those in the file.
        self._num_shared = 0
        self.cache = empty_cache

    def resume(self, tokens: list[int]) -> int:
        """Puts into `cache` as many of the first `tokens` as the file has. Returns their number."""
        if not self._path.exists():
            return 0
        saved = PagedCache.load(self._path, self._model.config)
        self._require_same_origin(saved)
        self._tokens = saved.metadata["tokens"]
        pairs = enumerate(zip(tokens, self._tokens, strict=False))
        differences = (index for index, (ours, theirs) in pairs if ours != theirs)
        count = self._num_shared = next(differences, min(len(tokens), len(self._tokens)))
        if count > 0 and not _take_back(saved, len(self._tokens) - count):
            self._note(f"This model cannot go back to token {count:,} of {self._path}")
            return 0
        if count > 0:
            self.cache = saved
        self._note(f"Reusing {count:,} of the {len(self._tokens):,} tokens in {self._path}")
        return count

    def compute(self, tokens: list[int]) -> float:
        """Adds to `cache` those of `tokens` that it lacks. Returns the seconds that it took."""
        given = {CACHE_KEYWORD: self.cache}
        ids = torch.tensor([tokens])
        return time_generation(self._model, ids, max_new_tokens=1, **given).prefill_seconds

    def save(self, tokens: list[int]) -> None:
        """Writes `cache`, unless the file is worth more than that."""
        if self._num_shared == len(tokens):
            return
        if 2 * self._num_shared < len(self._tokens):
            self._note(
                f"{self._path} holds another prompt, and is kept; delete it to save this one"
            )
            return
        self.cache.save(self._path, self._origin | {"tokens": tokens})
        megabytes = self._path.stat().st_size / 1e6
        self._note(f"Saved {len(tokens):,} tokens in {self._path} ({megabytes:,.1f} MB)")

    def _require_same_origin(self, saved: PagedCache) -> None:
        found, path = saved.metadata, self._path
        if not found.keys() >= {"tokens", *self._origin}:
            raise ValueError(
                f"{path} does not name its prompt: `generate --cache` did not write it"
            )
        if found["weights"] != self._origin["weights"]:
            raise ValueError(
                f"{path} was made with other weights, or with another --dtype; "
                "delete it, or name another file"
            )
        if found["formats"] != self._origin["formats"]:
            raise ValueError(
                f"{path} holds a cache of {found['formats']}, not {self._origin['formats']}; "
                "give the --kv-dtype and --value-dtype that it was made with, or name another file"
            )
        if saved.approximate != self.cache.approximate:
            raise ValueError(
                f"{path} was made {'with' if saved.approximate else 'without'} --approximate; "
                "do the same, or name another file"
            )


def _take_back(cache: PagedCache, count: int) -> bool:
    """A sliding window goes back only so far, and a recurrent state or a pooled one not at all."""
    try:
        if count > 0:
            cache.crop(-count)
    except (RuntimeError, ValueError):
        return False
    return True


def _fingerprint(model: PreTrainedModel) -> str:
    """From a sample of every tensor. A model's name would not tell of its retraining."""
    digest = hashlib.blake2b(digest_size=16)
    for parameter in model.parameters():
        numbers = parameter.detach().flatten()
        digest.update(f"{numbers.dtype}{list(parameter.shape)}".encode())
        # An odd step visits every column, as a width is all but always even.
        sample = numbers[:: len(numbers) // _SAMPLES_PER_TENSOR | 1]
        digest.update(sample.float().numpy().tobytes())
    return digest.hexdigest()
