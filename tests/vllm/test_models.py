"""What models ask of attention."""

import pytest
import tiny_models
import torch
import transformers
from engines import PROMPTS, check_tokens, engine, generate, greedy, take_runs
from huggingface_hub import snapshot_download
from vllm import PoolingParams

WHISPER_FILES = ["*.json", "*.txt", "model.safetensors"]


@pytest.mark.parametrize(
    ("make_model", "option"),
    [
        (tiny_models.granite, "sink_logits"),
        (tiny_models.gemma2, "softcap"),
        (tiny_models.bloom, "alibi_slopes"),
        (tiny_models.gemma4, "scale"),
        (tiny_models.llama4, "scale"),
        (tiny_models.mimo, "sink_logits"),
        (tiny_models.openpangu, "sink_keys"),
    ],
)
def test_model(make_model, option, tmp_path):
    model = make_model(tmp_path)
    with engine(model) as llm:
        generate(llm, model)
        assert any(option in run["options"] for run in take_runs(llm))


def test_layers_of_one_group_with_different_windows(tmp_path):
    model = tiny_models.granite(tmp_path)
    with engine(model, disable_hybrid_kv_cache_manager=True) as llm:
        generate(llm, model)
        assert len({run["plan"] for run in take_runs(llm)}) == 2


def test_encoder(tmp_path):
    model = tiny_models.modernbert(tmp_path)
    options = {
        "runner": "pooling",
        "pooler_config": {"task": "token_embed"},
        "skip_tokenizer_init": False,
    }
    with engine(model, max_num_batched_tokens=256, **options) as llm:
        for prompts in (PROMPTS, PROMPTS[2:]):
            results = llm.encode(
                [{"prompt_token_ids": prompt} for prompt in prompts],
                PoolingParams(use_activation=False),
                pooling_task="token_embed",
                use_tqdm=False,
            )
            for prompt, result in zip(prompts, results, strict=True):
                expected = model.reference(torch.tensor(prompt))
                torch.testing.assert_close(result.outputs.data, expected, atol=1e-3, rtol=0)
        assert take_runs(llm)


@pytest.mark.extended
@pytest.mark.stock_kernels
def test_cross_attention():
    name, start = "openai/whisper-tiny", [50258, 50259, 50359, 50363]
    seconds = torch.arange(16_000) / 16_000
    clips = [torch.sin(pitch * seconds**2).numpy() for pitch in (2_000, 9_000)]
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(
        name, attn_implementation="eager"
    ).requires_grad_(False)
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 3_000}
    model = tiny_models.Model(snapshot_download(name, allow_patterns=WHISPER_FILES), whisper)
    with engine(model, kv_cache_memory_bytes=256 << 20, **options) as llm:
        requests = [
            {
                "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (clip, 16_000)}},
                "decoder_prompt": {"prompt_token_ids": start},
            }
            for clip in clips
        ]
        results = llm.generate(requests, greedy(5), use_tqdm=False)
        assert take_runs(llm)
    for clip, result in zip(clips, results, strict=True):
        heard = features(clip, sampling_rate=16_000, return_tensors="pt").input_features
        ids = torch.tensor([start + list(result.outputs[0].token_ids)])
        check_tokens(result, whisper(heard, decoder_input_ids=ids).logits[0, len(start) - 1 : -1])


@pytest.mark.extended
@pytest.mark.stock_kernels
def test_hybrid_model(tmp_path):
    model = tiny_models.lfm2(tmp_path)
    with engine(model, poison=False, enable_prefix_caching=False) as llm:
        generate(llm, model)
        assert take_runs(llm)


@pytest.mark.extended
def test_compiled_model(tmp_path):
    model = tiny_models.openpangu(tmp_path)
    with engine(model, enforce_eager=False, kernel_config={"enable_jit_warmup": False}) as llm:
        generate(llm, model)
        assert take_runs(llm)
