"""The released path of `splitfuse._models`, which the benchmark needs too."""

from splitfuse._models import context_length, encode, load, load_config

__all__ = ["context_length", "encode", "load", "load_config"]
