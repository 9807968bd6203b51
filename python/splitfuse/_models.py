"""Loads a model and encodes its prompt, with one clear line for whatever goes wrong."""

import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

# Hardly any text has more characters per token, so this much of it shows whether it is too long.
_CHARACTERS_PER_TOKEN = 32


def load_config(name: str) -> Any:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name}: {_why_no_config(name, error)}") from error


def load(name: str, dtype: str) -> tuple[PreTrainedModel, Any]:
    """A causal language model with its stock attention, and its tokenizer."""
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    config = load_config(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=getattr(torch, dtype), trust_remote_code=False
        )
    except Exception as error:  # Each file format's reader has exceptions of its own.
        raise ValueError(f"cannot load the model {name}: {_first_line(error)}") from error
    return model, tokenizer


def context_length(model: PreTrainedModel) -> int:
    """The most tokens that the model takes, prompt and answer together."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def encode(model: PreTrainedModel, tokenizer: Any, text: str, *, chat: bool) -> torch.Tensor:
    """The prompt's tokens, [1, length], which leave room for at least one more."""
    templated = chat and tokenizer.chat_template is not None
    if templated:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    limit = context_length(model)
    for part in dict.fromkeys([text[: limit * _CHARACTERS_PER_TOKEN], text]):
        ids = tokenizer.encode(part, add_special_tokens=not templated, verbose=False)
        if len(ids) >= limit:
            raise ValueError(
                f"the prompt is too long: it has {'' if part == text else 'over '}{len(ids):,} "
                f"tokens, and {model.name_or_path} takes {limit:,}, its answer included"
            )
    if not ids:
        raise ValueError(f"the prompt has no tokens; does {model.name_or_path} have a tokenizer?")
    return torch.tensor([ids])


def _why_no_config(name: str, error: Exception) -> str:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").exists():
        return "the folder has no config.json"
    if path.is_file():
        return "it is a file; give the folder that holds the model's config.json"
    if isinstance(error.__cause__, GatedRepoError):
        return "it is gated; accept its terms on the hub, and log in with `hf auth login`"
    if isinstance(error, OSError) and not path.is_dir():
        return "there is no such folder, and the hub has no such model or cannot be reached"
    return _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
