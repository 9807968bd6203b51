"""Checks a file that a command will write, so that minutes of work are not lost to a slip."""

import os
from pathlib import Path


def require_writable(option: str, path: Path) -> None:
    is_file_in_a_folder = path.parent.is_dir() and not path.is_dir()
    if not (is_file_in_a_folder and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ValueError(f"{option} is {path}, but must be a writable file in an existing folder")
