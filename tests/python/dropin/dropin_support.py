import splitfuse as sf


def served():
    return sum(each["calls"] for name, each in sf.stats().items() if name != "pytorch")


def fallbacks():
    """The calls that were left to PyTorch, by reason."""
    return sf.stats().get("pytorch", {}).get("slow_paths", {})
