"""`splitfuse llama-plugin`. It imports nothing of the cli extra, and so works without it."""

from pathlib import Path

from splitfuse import _core


def llama_plugin() -> None:
    """Print the path of the llama.cpp plug-in, for GGML_BACKEND_PATH."""
    path = Path(_core.__file__).with_name("libggml-splitfuse.so")
    if not path.is_file():
        raise FileNotFoundError(
            f"the llama.cpp plug-in, {path}, was not built: reinstall splitfuse"
        )
    print(path)
