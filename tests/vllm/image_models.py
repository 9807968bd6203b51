"""Random models whose image tokens see each other, saved for vLLM with their processors."""

import re
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import COMMON, VOCABULARY, WINDOW_THEN_FULL, gemma4_config, randomised
from tokenizers import Regex, Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Split

# The vocabulary's last tokens. Text prompts keep below them.
MARKS = {
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "image_token": "<image>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "audio_token": "<audio>",
    "video_token": "<|video|>",
}
WORDS = [*("\n" * count for count in range(1, 5)), *MARKS.values()]
FIRST_WORD = VOCABULARY - len(WORDS)
IDS = {word: FIRST_WORD + index for index, word in enumerate(WORDS)}
VISION = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}


@dataclass
class ImageModel:
    path: str
    model: torch.nn.Module
    processor: transformers.ProcessorMixin
    placeholder: int  # Stands for an image in a prompt.
    options: dict  # For the engine.

    def reference(self, ids, images):
        """Logits for token ids in which the placeholders have been expanded."""
        pixels = self.processor.image_processor(images, return_tensors="pt") if images else {}
        inputs = {name: value for name, value in pixels.items() if not name.startswith("num_")}
        is_gemma3 = self.model.config.model_type == "gemma3"
        types = "token_type_ids" if is_gemma3 else "mm_token_type_ids"
        inputs[types] = (ids[None] == IDS["<image>"]).long()
        return self.model(ids[None], **inputs).logits[0]


def random_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(48, 48, 3), dtype="u1"))


def tokenizer():
    vocabulary = {f"t{token}": token for token in range(FIRST_WORD)} | IDS
    words = Tokenizer(WordLevel(vocabulary, unk_token="t3"))
    words.pre_tokenizer = Split(Regex(r"\n+|t\d+"), "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="t0",
        bos_token="t1",
        eos_token="t2",
        extra_special_tokens=MARKS,
    )


def saved(folder, config, processor, placeholder, **options):
    model = randomised(config, transformers.AutoModelForImageTextToText)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    options |= {"skip_tokenizer_init": False, "skip_mm_profiling": True}
    return ImageModel(str(folder), model, processor, IDS[placeholder], options)


def gemma3(folder, **changes):
    """Images of 36 tokens, which see each other in every layer."""
    text = {"sliding_window": 40, "layer_types": WINDOW_THEN_FULL, "tie_word_embeddings": True}
    config = transformers.Gemma3Config(
        text_config=COMMON | text | {"query_pre_attn_scalar": 32} | changes,
        vision_config=VISION | {"num_attention_heads": 2, "image_size": 48, "patch_size": 8},
        mm_tokens_per_image=36,
        boi_token_index=IDS["<boi>"],
        eoi_token_index=IDS["<eoi>"],
        image_token_index=IDS["<image>"],
    )
    config.vision_config.vision_use_head = False
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(images, tokenizer(), image_seq_length=36)
    model = saved(folder, config, processor, "<boi>")
    # vLLM expects the names of the released checkpoints.
    weights = load_file(folder / "model.safetensors")
    renamed = {
        re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): weight
        for name, weight in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")
    return model


def gemma4(folder, **changes):
    """Images of 64 tokens, which see each other in the windowed layers alone, within the window."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    patches = {"patch_size": 2, "position_embedding_size": 256, "default_output_length": 70}
    config = transformers.Gemma4Config(
        text_config=gemma4_config(use_bidirectional_attention="vision", **changes),
        vision_config=VISION | heads | patches,
        boi_token_id=IDS["<boi>"],
        eoi_token_id=IDS["<eoi>"],
        image_token_id=IDS["<image>"],
        video_token_id=IDS["<|video|>"],
        audio_token_id=IDS["<audio>"],
        boa_token_id=IDS["<boa>"],
        eoa_token_index=IDS["<eoa>"],
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70),
        tokenizer(),
        transformers.Gemma4VideoProcessor(patch_size=2),
        image_seq_length=70,
    )
    return saved(folder, config, processor, "<image>", limit_mm_per_prompt={"video": 0})
