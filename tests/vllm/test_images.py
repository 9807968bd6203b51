"""Image tokens that see each other: in a layer against the oracle, and in Gemma 3 and 4."""

import image_models
import pytest
import tiny_models
import torch
from engines import CHUNK, check_tokens, configured, engine, greedy, random_prompts, take_runs
from image_models import FIRST_WORD, random_image
from layers import CONNECTOR, HEADS, LENGTHS, Layer, make_layer, new_rows

from oracle import assert_close

# At either end of a request, side by side, across blocks, of one token, and out of order.
SPANS = {0: [(60, 69), (0, 4), (5, 12), (20, 45), (50, 50)], 1: [], 2: [(3, 9)]}


def masks(causal, window, within_window):
    """As vLLM's GPU backends define it: the usual keys, and those of the query's own span."""
    for request, length in enumerate(LENGTHS):
        distance = torch.arange(length)[:, None] - torch.arange(length)
        reach = window or length
        visible = (distance.abs() < reach) & ((distance >= 0) | (not causal[request]))
        for first, last in SPANS[request]:
            span = slice(first, last + 1), slice(first, last + 1)
            visible[span] |= distance[span] < (reach if within_window else length)
        yield visible


@pytest.mark.parametrize("causal", [[True, True, True], [False, True, True], [True, True, False]])
@pytest.mark.parametrize(
    ("window", "within_window"), [(None, False), (30, False), (9, False), (9, True), (1, True)]
)
@pytest.mark.parametrize("share_prefixes", "01")
def test_spans(llama, causal, window, within_window, share_prefixes, monkeypatch):
    monkeypatch.setenv("SPLITFUSE_VLLM_SHARE_PREFIXES", share_prefixes)
    options = {"per_layer_sliding_window": window, "mm_prefix_clamp_sliding_window": within_window}
    with configured(llama) as config:
        layer = Layer(config, **options)
        expected = layer.expected([False] * 3, masks(causal, window, within_window))
        # The whole prompts; then, as after hits in the prefix cache, from inside and after a span.
        for cached in [(0, 0, 0), (32, 0, 10), (69, 0, 32)]:
            step = layer.build(cached=cached, causal=torch.tensor(causal), mm_req_doc_ranges=SPANS)
            assert_close(layer.run(step, cached), expected[new_rows(cached)])


def test_spans_with_alibi_sinks_and_a_soft_cap(llama):
    slopes, sinks = [2.0**-head for head in range(HEADS)], torch.linspace(-1, 3, HEADS)
    with configured(llama) as config:
        layer = Layer(config, alibi_slopes=slopes, sinks=sinks, logits_soft_cap=2.0)
        out = layer.run(layer.build(mm_req_doc_ranges=SPANS))
    options = {"alibi_slopes": slopes, "sink_logits": sinks, "softcap": 2.0}
    assert_close(out, layer.expected([False] * 3, masks([True] * 3, None, False), **options))


@pytest.mark.parametrize(
    ("spans", "options", "message"),
    [
        ([(60, 70)], {}, "ends this step after token 69"),
        ([(2, 9), (9, 12)], {}, "overlaps another span"),
        ([(2, 20)], {"alibi_slopes": [1.0] * HEADS, "per_layer_sliding_window": 9}, "ALiBi"),
    ],
)
def test_spans_that_cannot_be_served(llama, spans, options, message):
    with configured(llama) as config, pytest.raises(ValueError, match=message):
        layer = Layer(config, **options)
        layer.run(layer.build(mm_req_doc_ranges={0: spans}))


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return image_models.gemma3(tmp_path_factory.mktemp("gemma3"))


def generate(llm, model, *prompts):
    """Each prompt is a list of images, and of lengths of text."""
    requests, images = [], [[part for part in p if not isinstance(part, int)] for p in prompts]
    for prompt, own in zip(prompts, images, strict=True):
        ids = []
        for part in prompt:
            is_text = isinstance(part, int)
            text = random_prompts(part, seed=part)[0] if is_text else []
            ids += [token % (FIRST_WORD - 3) + 3 for token in text] or [model.placeholder]
        requests.append({"prompt_token_ids": ids, "multi_modal_data": {"image": own}})
    results = llm.generate(requests, greedy(3), use_tqdm=False)
    for result, own in zip(results, images, strict=True):
        ids = torch.tensor(result.prompt_token_ids + list(result.outputs[0].token_ids)[:-1])
        check_tokens(result, model.reference(ids, own)[-3:])
    return results


def test_gemma3(gemma3):
    first, second = random_image(0), random_image(1)
    with engine(gemma3, enable_prefix_caching=True, **gemma3.options) as llm:
        # The first chunk would end inside an image.
        generate(llm, gemma3, [CHUNK - 20, first, 3, second, 2], [5])
        # The first request leaves too little of the step for the image that starts the second.
        generate(llm, gemma3, [CHUNK - 10], [first, 4])
        # The cached blocks end inside the image, and the step again has too little room.
        generate(llm, gemma3, [10, second, 2])
        _, result = generate(llm, gemma3, [CHUNK - 5], [10, second, 3])
        assert result.num_cached_tokens == 32
        assert not any({"mask", "bias"} & set(run["options"]) for run in take_runs(llm))


@pytest.mark.parametrize(
    "one_group", [False, pytest.param(True, marks=pytest.mark.extended, id="one_group")]
)
def test_gemma4(one_group, tmp_path):
    model = image_models.gemma4(tmp_path, global_head_dim=32 if one_group else 64)
    with engine(model, disable_hybrid_kv_cache_manager=one_group, **model.options) as llm:
        generate(llm, model, [50, random_image(0), 2], [5])


@pytest.mark.extended
def test_gemma4_with_its_drafter(tmp_path):
    model = image_models.gemma4(tmp_path / "target")
    drafter = tiny_models.gemma4_drafter(tmp_path / "drafter")
    speculation = {"model": drafter.path, "num_speculative_tokens": 2}
    with engine(model, speculative_config=speculation, **model.options) as llm:
        generate(llm, model, [50, random_image(0), 2], [5])


@pytest.mark.extended
@pytest.mark.v2_runner
def test_images_under_decode_context_parallelism(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    model = image_models.gemma3(tmp_path, num_key_value_heads=1, layer_types=2 * ["full_attention"])
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with engine(model, **ranks, **model.options) as llm:
        generate(llm, model, [5, random_image(0), 2], [5])
        assert {run["heads"] for run in take_runs(llm)} == {4}


def test_images_stay_with_us_where_we_step_aside(gemma3, stepped_aside):
    with engine(gemma3, **gemma3.options) as llm:
        generate(llm, gemma3, [5, random_image(0), 2])


def test_images_are_never_handed_back(gemma3):
    option = {"kv_transfer_config": CONNECTOR}
    refused = pytest.raises(ValueError, match="see each other .* together with")
    with configured(gemma3, **gemma3.options | option) as config, refused:
        make_layer(config)
    with configured(gemma3, language_model_only=True, **gemma3.options | option) as config:
        assert make_layer(config).impl.handed_back
