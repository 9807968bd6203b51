"""Reads a prompt as people save it, and gives the text that a clean UTF-8 file would hold."""

import io
import json
import re
import sys
import unicodedata
from pathlib import Path

_MAX_BYTES = 256 << 20

# No text has these. UTF-16 that is read as UTF-8 does: Cyrillic has 0x04 in every other byte.
_CONTROL = re.compile("[\x01-\x06\x10-\x19]")
_NOT_PLAIN_TEXT = {
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a ZIP archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"\x1f\x8b": "compressed with gzip",
}


def read_prompt(
    text: str | None, file: Path | None, encoding: str | None = None, *, raw: bool = False
) -> str:
    """The file's text, then `text`, with a blank line between them. The file "-" is stdin.

    A `raw` prompt is one that the model continues, so all its blanks count and are kept.
    """
    if encoding is not None and file is None:
        raise ValueError("--encoding applies to --file, and there is none")
    parts = [] if file is None else [_read_file(file, encoding, raw)]
    if text is not None:
        if any(unicodedata.category(character) == "Cs" for character in text):
            raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()} text")
        parts.append(_filled(text if raw else _tidy(_as_typed(text)), "the prompt"))
    if not parts:
        raise ValueError("give a prompt, a --file, or both")
    return "\n\n".join(parts)


def _read_file(file: Path, encoding: str | None, raw: bool) -> str:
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
    text = _as_typed(_decode(data, encoding, name))
    return _filled(text if raw else _tidy(text), name)


def _decode(data: bytes, encoding: str | None, name: str) -> str:
    try:
        text = data.decode(encoding or json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32.
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not known; try utf-8 or cp1252") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{name} is not {encoding or error.encoding} text "
            f"(line {line} has the byte {error.object[error.start]:#04x}); "
            "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from error
    if "\0" in text or (encoding is None and _CONTROL.search(text)):
        raise ValueError(
            f"{name} has NUL bytes or control characters, so it is not plain text; "
            "if it is, name its encoding, as in --encoding utf-16-le"
        )
    return text


def _as_typed(text: str) -> str:
    """Undoes what saving a file adds: a byte order mark, and other line and file ends."""
    return io.StringIO(text.replace("\ufeff", ""), newline=None).read().removesuffix("\x1a")


def _tidy(text: str) -> str:
    """Undoes what editors do unseen, since each such difference would change the tokens."""
    text = unicodedata.normalize("NFC", text.replace("\xa0", " ")).rstrip().removesuffix("\x1a")
    return "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")


def _filled(text: str, name: str) -> str:
    if not text:
        raise ValueError(f"{name} is empty")
    return text
