"""What splitfuse and its peers have in common: a way to be called, timed and checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from .case import Case
from .inputs import Inputs

Call = Callable[[], Any]


class RefusedError(Exception):
    """A peer cannot run a case. The message completes "<peer>: ..."."""


@dataclass(frozen=True)
class Run:
    #: The same call on each copy of the keys and values.
    calls: Sequence[Call]
    #: Turns what a call returns into [tokens, q_heads, value_dim]. It is not timed.
    output: Callable[[Any], Tensor]


#: One way to call a peer: prepares the calls, given the inputs and the number of copies.
Form = Callable[[Inputs, int], Run]


class Peer(Protocol):
    """Making one imports its package, and raises ImportError if that cannot serve."""

    version: str

    def forms(self, case: Case) -> Mapping[str, Form]:
        """The forms worth trying, by name, likeliest first. May raise RefusedError."""


def in_turn(calls: Sequence[Call]) -> Call:
    """One call that makes all of `calls`. A single one is returned as it is, to add no cost."""
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]
