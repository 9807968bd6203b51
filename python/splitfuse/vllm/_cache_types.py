"""The values of --kv-cache-dtype that splitfuse serves, and what each stores."""

from typing import NamedTuple


class Formats(NamedTuple):
    keys: str
    values: str


# With the scales of the layer's checkpoint.
FP8_TYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
# Rotated, and with a scale for each key and each value of each head.
INTEGER_TYPES = {
    "int8_per_token_head": Formats("int8", "int8"),
    "splitfuse_k8v4": Formats("int8", "int4"),
    "int4_per_token_head": Formats("int4", "int4"),
}
# The names that the plug-in adds, and the torch type of their blocks.
# vLLM 0.35 refuses its own names for the 16-bit types under weights of another type.
OWN_TYPES = {
    "splitfuse_bfloat16": "bfloat16",
    "splitfuse_float16": "float16",
    "splitfuse_k8v4": "uint8",
}
CACHE_TYPES = ("auto", "bfloat16", "float16", *FP8_TYPES, *(INTEGER_TYPES | OWN_TYPES))
