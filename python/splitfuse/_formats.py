"""The names of the cache formats. Importing this needs no framework."""

FLOAT_FORMATS = ("float32", "bfloat16", "float16")
QUANTIZED_FORMATS = ("int8", "q8_0", "float8_e4m3fn", "float8_e5m2", "int4", "q4_0")
FORMATS = FLOAT_FORMATS + QUANTIZED_FORMATS
# These keep a float32 scale for each token and head, beside the rows.
SCALED_FORMATS = ("int8", "int4")


def format_name(argument: str, dtype: object) -> str | None:
    """The name of a format that is given by name or as a torch type. None stays None."""
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in FORMATS:
        raise ValueError(f"{argument} is {dtype}, but must be one of {', '.join(FORMATS)}")
    return None if dtype is None else name


def describe_pair(dtype: str, value_dtype: str) -> str:
    """The formats of keys and values, as in "int8" and "int8/int4"."""
    return dtype if dtype == value_dtype else f"{dtype}/{value_dtype}"
