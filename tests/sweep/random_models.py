"""Builds a model class tiny and random, and makes up inputs for it."""

import copy
import inspect
import typing
import warnings

import torch
from tiny_configs import FIRST_SPECIAL_TOKEN, RECIPES, shrink
from transformers import PreTrainedConfig

BATCH, LENGTH, DECODER_LENGTH = 2, 14, 7
_MAX_WEIGHTS = 12_000_000


class _NoInputs(Exception):
    """Another size will not help."""


def first_that_runs(model_class):
    """A model with eager attention, the configuration that it was built from, and its inputs."""
    default, errors = _default_config(model_class), []
    for recipe in RECIPES:
        try:
            config = shrink(default, recipe)
            with torch.device("meta"):
                size = build(model_class, config, "eager").num_parameters()
            if size > _MAX_WEIGHTS:
                raise MemoryError(f"it has {size:,} weights")
            model = _randomised(build(model_class, config, "eager"))
            return model, config, _inputs_that_run(model)
        except (ImportError, _NoInputs):
            raise
        except Exception as error:
            errors.append(error)
    raise errors[0]


def build(model_class, config, attention):
    config = copy.deepcopy(config)
    config._attn_implementation = attention
    torch.manual_seed(0)
    return model_class(config).eval()


def with_splitfuse(model_class, config, weights):
    """The model, and whether it warned that it will not use splitfuse."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = build(model_class, config, "splitfuse")
    model.load_state_dict(weights)
    return model, any("splitfuse is not used" in str(warning.message) for warning in caught)


def _default_config(model_class):
    """A part of a larger model inherits the whole's `config_class`, so annotations come first."""
    declared = [inspect.signature(model_class.__init__).parameters.get("config")]
    kinds = [parameter.annotation for parameter in declared if parameter is not None]
    kinds = [*(typing.get_args(kinds[0]) or kinds if kinds else ()), model_class.config_class]
    kinds = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, PreTrainedConfig)]
    if not kinds:
        raise TypeError("it declares no configuration")
    default = kinds[0]()
    if model_class.__name__.endswith(("ForCausalLM", "LMHeadModel")) and "is_decoder" in vars(
        default
    ):
        default.is_decoder = True
    return default


def _randomised(model):
    """Stock weights are so small that attention is nearly uniform, and many gates start shut."""
    tables = {id(layer.weight) for layer in model.modules() if type(layer) is torch.nn.Embedding}
    for weight in model.parameters():
        if not weight.is_floating_point() or weight.numel() == 0:
            continue
        if weight.ndim < 2:
            size = weight.nan_to_num_().clamp_(-10, 10).abs()
            weight.add_(0.2 * torch.randn_like(weight) * size.clamp(max=1).where(size > 1e-3, 1))
        elif id(weight) in tables:
            weight.normal_(std=0.5)
        else:
            weight.normal_(std=weight[0].numel() ** -0.5)
    return model


def tokens(*shape):
    return torch.randint(3, FIRST_SPECIAL_TOKEN - 20, shape)


def _inputs_that_run(model):
    errors = []
    for inputs in _candidate_inputs(model):
        try:
            model(**inputs)
        except Exception as error:
            errors.append(error)
        else:
            return inputs
    raise errors[0] if errors else _NoInputs("we cannot make up its inputs")


def parameters_of(model):
    return inspect.signature(model.forward).parameters


def _setting(config, *names, default=None):
    """The first of these fields, in the configuration or in one of its parts."""
    parts = [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    values = (vars(part).get(name) for name in names for part in [config, *parts])
    return next((value for value in values if value), default)


def _image_shape(config):
    vision = getattr(config, "vision_config", None) or config
    size = _setting(vision, "image_size", default=64)
    size = tuple(size.values()) if isinstance(size, dict) else size
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    return (_setting(vision, "num_channels", default=3), *sides)


def _candidate_inputs(model):
    """From the simplest to the richest."""
    torch.manual_seed(0)
    config, takes = model.config, parameters_of(model)
    choices = (2,) if type(model).__name__.endswith("ForMultipleChoice") else ()
    text = {"input_ids": tokens(BATCH, *choices, LENGTH)} if "input_ids" in takes else {}
    if "Classification" in type(model).__name__ and text and config.is_encoder_decoder:
        text["input_ids"][:, 8] = _setting(config, "eos_token_id", default=2)
    decoder = {}
    if "decoder_input_ids" in takes and "Classification" not in type(model).__name__:
        decoder = {"decoder_input_ids": tokens(BATCH, DECODER_LENGTH)}

    image, frames = _image_shape(config), _setting(config, "num_frames", default=2)
    bins = _setting(
        config, "num_mel_bins", "feature_projection_input_dim", "feature_size", default=80
    )
    width = _setting(config, "hidden_size", "d_model", default=64)
    shapes = {
        "pixel_values": [image, (frames, *image)],
        "pixel_values_videos": [(frames, *image)],
        "input_features": [
            (bins, 2 * _setting(config, "max_source_positions", default=32)),
            (64, bins),
        ],
        "input_values": [(4000,), (1, 4000), (_setting(config, "max_length", default=64), bins)],
        "inputs_embeds": [(LENGTH, width)],
        "past_values": [(_setting(config, "context_length", default=32), 1)],
    }
    if text:
        yield text | decoder
    for name in (name for name in shapes if name in takes):
        for shape in shapes[name]:
            signal = {name: torch.randn(BATCH, *shape)}
            yield signal | decoder
            if text:
                yield signal | text | decoder
                if "qformer_input_ids" in takes:
                    yield signal | text | {"qformer_input_ids": tokens(BATCH, 5)}
    if "grid_thw" in takes:
        patches, grid = _patches(config)
        yield {next(iter(takes)): patches, "grid_thw": grid}


def _patches(config):
    """Two images of 4 by 4 patches, for the models that take a flat list of them."""
    vision = getattr(config, "vision_config", config)
    size = 3 * vision.patch_size**2 * _setting(vision, "temporal_patch_size", default=1)
    return torch.randn(BATCH * 16, size), torch.tensor([[1, 4, 4]] * BATCH)


def with_images(model):
    """A prompt with an image in the middle of each row. Raises if we cannot make one."""
    torch.manual_seed(0)
    takes = parameters_of(model)
    if "image_grid_thw" in takes:
        images = dict(zip(("pixel_values", "image_grid_thw"), _patches(model.config), strict=True))
    else:
        images = {"pixel_values": torch.randn(BATCH, *_image_shape(model.config))}
    features = model.get_image_features(**images).pooler_output
    features = features if torch.is_tensor(features) else torch.cat(list(features))
    count = features.numel() // features.shape[-1] // BATCH
    ids = tokens(BATCH, count + 9)
    ids[:, 4 : 4 + count] = model.config.image_token_id
    is_image = (ids == model.config.image_token_id).long()
    types = {name: is_image for name in ("token_type_ids", "mm_token_type_ids") if name in takes}
    return {"input_ids": ids} | images | types
