"""Which chip the operators stand for, and whether its limits are enforced."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

CHIPS = ("A2", "310P")


@dataclass
class Settings:
    chip: str = "A2"
    strict: bool = False

    def change(self, chip: str, strict: bool) -> None:
        if chip not in CHIPS:
            raise ValueError(f"chip is {chip!r}, but must be one of {CHIPS}")
        self.chip, self.strict = chip, strict


current = Settings()


@contextmanager
def settings(*, chip: str | None = None, strict: bool | None = None) -> Iterator[None]:
    """Changes the chip ("A2" or "310P") or strict mode, for all threads, until the block ends.

    In strict mode the operators also refuse what the chip's documented limits refuse.
    """
    before = (current.chip, current.strict)
    current.change(before[0] if chip is None else chip, before[1] if strict is None else strict)
    try:
        yield
    finally:
        current.change(*before)
