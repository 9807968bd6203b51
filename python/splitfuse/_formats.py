"""The names of the cache formats. Importing this needs no framework."""

FLOAT_FORMATS = ("float32", "bfloat16", "float16")
QUANTIZED_FORMATS = ("int8", "q8_0", "float8_e4m3fn", "float8_e5m2", "int4", "q4_0")
FORMATS = FLOAT_FORMATS + QUANTIZED_FORMATS
# These keep a float32 scale for each token and head, beside the rows.
SCALED_FORMATS = ("int8", "int4")
# A sketch lies in blocks of this many keys, and takes head sizes in multiples of it.
SKETCH_BLOCK = 16


def format_name(argument: str, dtype: object) -> str | None:
    """The name of a format that is given by name or as a torch type. None stays None."""
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in FORMATS:
        raise ValueError(f"{argument} is {dtype}, but must be one of {', '.join(FORMATS)}")
    return None if dtype is None else name


def sketch_shape(num_pages: int, heads: int, page_size: int, head_dim: int) -> tuple[int, ...]:
    """Of the bytes that `KVCache.wrap` takes as a sketch."""
    return num_pages, heads, page_size + -page_size % SKETCH_BLOCK, head_dim // 2 + 4


def describe_pair(dtype: str, value_dtype: str) -> str:
    """The formats of keys and values, as in "int8" and "int8/int4"."""
    return dtype if dtype == value_dtype else f"{dtype}/{value_dtype}"
