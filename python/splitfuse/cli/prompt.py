"""Reads a prompt as people save it, and gives the text that a clean UTF-8 file would hold."""

import codecs
import io
import sys
import unicodedata
from pathlib import Path

_MAX_BYTES = 256 << 20

# UTF-32 comes first: its little-endian mark begins like UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_PLAIN_TEXT = {
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a ZIP archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"\x1f\x8b": "compressed with gzip",
}


def read_prompt(text: str | None, file: Path | None, encoding: str | None = None) -> str:
    """The file's text, then `text`, with a blank line between them. The file "-" is stdin."""
    if encoding is not None and file is None:
        raise ValueError("--encoding applies to --file, and there is none")
    parts = [] if file is None else [_read_file(file, encoding)]
    if text is not None:
        if any(unicodedata.category(character) == "Cs" for character in text):
            raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()} text")
        parts.append(_clean(text, "the prompt"))
    if not parts:
        raise ValueError("give a prompt, a --file, or both")
    return "\n\n".join(parts)


def _read_file(file: Path, encoding: str | None) -> str:
    is_stdin = str(file) == "-"
    name = "standard input" if is_stdin else str(file)
    try:
        with open(0 if is_stdin else file, "rb", closefd=not is_stdin) as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OSError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{name} is over {_MAX_BYTES >> 20} MiB, too long for any model")
    for signature, kind in _NOT_PLAIN_TEXT.items():
        if data.startswith(signature):
            raise ValueError(f"{name} is {kind}; save it as plain text")
    return _clean(_decode(data, encoding or _detect_encoding(data), name), name)


def _detect_encoding(data: bytes) -> str:
    """Finds the Unicode encodings. The 8-bit ones cannot be told apart, so they are not guessed."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero high bytes of spaces, digits and Latin letters.
    even_zeros, odd_zeros = data[0::2].count(0), data[1::2].count(0)
    if abs(even_zeros - odd_zeros) * 20 > len(data) and min(even_zeros, odd_zeros) * 20 < len(data):
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    return "utf-8"


def _decode(data: bytes, encoding: str, name: str) -> str:
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not known; try utf-8 or cp1252") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{name} is not {encoding} text (line {line} has the byte {data[error.start]:#04x}); "
            "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from error
    if "\0" in text:
        raise ValueError(
            f"{name} has NUL bytes, so it is not plain text; "
            "if it is, name its encoding, as in --encoding utf-16-le"
        )
    return text


def _clean(text: str, name: str) -> str:
    """Undoes what editors do unseen, since each such difference would change the tokens."""
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))
    lines = io.StringIO(text.rstrip().removesuffix("\x1a"), newline=None)
    text = "\n".join(line.rstrip() for line in lines).strip("\n")
    if not text:
        raise ValueError(f"{name} is empty")
    return text
