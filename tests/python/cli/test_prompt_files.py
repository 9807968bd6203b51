"""A prompt file gives the text of a clean one, or a message that names the cause."""

import codecs
import gzip
import unicodedata

import pytest

from splitfuse.cli.prompt import read_prompt

TEXT = "  Le café coûte 3 €.\n\nIs that a lot? 🙂"
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def save_and_read(data, text=None, encoding=None):
        (tmp_path / "prompt.txt").write_bytes(data)
        return read_prompt(text, tmp_path / "prompt.txt", encoding)

    return save_and_read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, name) for mark in ("", "\ufeff") for name in UNICODE],
)
def test_encodings_and_line_ends(read, mark, encoding, newline):
    assert read(f"{mark}{TEXT}\n".replace("\n", newline).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    "saved",
    [
        f"\n\n{TEXT}\n\n",
        f"{TEXT}\r\n\x1a",
        TEXT.replace("\n", " \t\n"),
        TEXT.replace(" ", "\xa0"),
        unicodedata.normalize("NFD", TEXT),
    ],
)
def test_what_editors_add_is_dropped(read, saved):
    assert read(saved.encode()) == TEXT


def test_a_raw_prompt_keeps_its_blanks(tmp_path):
    code = "\ndef f(): \n    "
    (tmp_path / "code.py").write_bytes(code.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_prompt(code, None, raw=True) == code
    assert read_prompt(None, tmp_path / "code.py", raw=True) == code


def test_a_named_encoding_and_a_question(read):
    assert read("3 €\r\n".encode("cp1252"), "How much?", "cp1252") == "3 €\n\nHow much?"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (
            "one\ncafé\n".encode("cp1252"),
            r"not utf-8 text \(line 2 has the byte 0xe9\).*--encoding",
        ),
        (TEXT.encode("utf-16")[:-1], "not utf-16-le text"),
        (b"one, two\0\0", "NUL bytes"),
        ("Привет".encode("utf-16-le"), "control characters.*--encoding utf-16-le"),
        ("Привет".encode("utf-16-be"), "control characters.*--encoding utf-16-le"),
        (b"%PDF-1.7\n", "a PDF document"),
        (b"{\\rtf1\\ansi Hello}", "an RTF document"),
        (gzip.compress(b"Hello", mtime=0), "gzip"),
    ],
)
def test_what_cannot_be_read_is_explained(read, data, cause):
    with pytest.raises(ValueError, match=f"prompt.txt .*{cause}"):
        read(data)


def test_other_mistakes(read, tmp_path):
    with pytest.raises(ValueError, match="--encoding klingon is not known"):
        read(b"Hello", encoding="klingon")
    with pytest.raises(OSError, match="cannot read .*: Is a directory"):
        read_prompt(None, tmp_path)
    with pytest.raises(ValueError, match="give a prompt"):
        read_prompt(None, None)
    with pytest.raises(ValueError, match="the prompt is empty"):
        read_prompt(" ", None)
    with pytest.raises(ValueError, match="--encoding applies to --file"):
        read_prompt("Hello", None, "cp1252")
