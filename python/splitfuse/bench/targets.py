"""The speeds that splitfuse aims for, and whether a result reaches them."""

from __future__ import annotations

from dataclasses import dataclass

from .case import Case
from .results import Result, Spread, Verdict

# No kernel gets much closer to a ceiling, so no lead over a peer need be greater.
_REACHABLE_SHARE = 0.85


def format_ratio(ratio: Spread) -> str:
    return f"{ratio.median:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"


@dataclass(frozen=True)
class OverPeer:
    """At least `ratio` times the speed of `peer`, or of the fastest one."""

    ratio: float
    peer: str | None = None

    def describe(self) -> str:
        return f"{self.ratio:g}x {self.peer or 'the fastest peer'}"

    def judge(self, result: Result) -> Verdict:
        peer = self.peer or result.fastest_peer
        if peer is None or peer not in result.peers:
            return Verdict(self.describe(), "", None)
        speedup = result.speedup_over(result.peers[peer])
        share = result.share_of_limit
        if (
            self.ratio > 1
            and share
            and share.median * self.ratio / speedup.median > _REACHABLE_SHARE
        ):
            return Verdict(
                f"{_REACHABLE_SHARE:.0%} of the limit, as {self.describe()} needs more",
                f"{share.median:.0%}; {format_ratio(speedup)} {peer}",
                share.median >= _REACHABLE_SHARE,
            )
        return Verdict(
            self.describe(), f"{format_ratio(speedup)} {peer}", speedup.median >= self.ratio
        )


@dataclass(frozen=True)
class ShareOfLimit:
    share: float

    def describe(self) -> str:
        return f"{self.share:.0%} of the limit"

    def judge(self, result: Result) -> Verdict:
        if (share := result.share_of_limit) is None:
            return Verdict(self.describe(), "", None)
        measured = f"{share.median:.0%} ({share.low:.0%}-{share.high:.0%})"
        return Verdict(self.describe(), measured, share.median >= self.share)


@dataclass(frozen=True)
class OverBaseline:
    """At least `ratio` times the speed of splitfuse on `cases`, run one after another."""

    ratio: float
    baseline: str
    cases: tuple[Case, ...] = ()

    def describe(self) -> str:
        if self.ratio < 1:
            return f"at most {1 / self.ratio:.3g}x the time of {self.baseline}"
        return f"{self.ratio:g}x {self.baseline}"

    def judge(self, result: Result) -> Verdict:
        if (baseline := result.baselines.get(self.baseline)) is None:
            return Verdict(self.describe(), "", None)
        speedup = result.speedup_over(baseline)
        cost = Spread.of_ratios(result.ours.seconds, baseline.seconds)
        measured = format_ratio(cost if self.ratio < 1 else speedup)
        return Verdict(self.describe(), measured, speedup.median >= self.ratio)


Target = OverPeer | ShareOfLimit | OverBaseline
