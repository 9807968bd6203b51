"""openPangu's sink keys are derived from weights, however those arrive."""

import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
from engines import PROMPTS, engine, generate
from safetensors.torch import load_file, save_file

PROMPT = PROMPTS[2:]


@pytest.fixture(scope="module")
def openpangu(tmp_path_factory):
    return tiny_models.openpangu(tmp_path_factory.mktemp("openpangu"))


def test_sharded_state(openpangu, tmp_path):
    # Not vLLM's save_sharded_state, which on a CPU leaves out the matrices that it has packed.
    state = load_file(Path(openpangu.path, "model.safetensors"))
    for layer in ("model.layers.0.", "model.layers.1."):
        halves = [state.pop(f"{layer}mlp.{half}_proj.weight") for half in ("gate", "up")]
        state[f"{layer}mlp.gate_up_proj.weight"] = torch.cat(halves)
        for name in ("q", "k", "v", "prob"):
            state[f"{layer}self_attn.attn._{name}_scale"] = torch.tensor(1.0)
    save_file(state, tmp_path / "model-rank-0-part-0.safetensors")
    shutil.copy(Path(openpangu.path, "config.json"), tmp_path)
    saved = tiny_models.Model(str(tmp_path), openpangu.reference)
    with engine(saved, load_format="sharded_state") as llm:
        generate(llm, saved, PROMPT)


def sink_weights(model):
    return {name: x for name, x in model.named_parameters() if name.endswith("param_sink_key")}


def test_weights_that_change_in_a_running_engine(openpangu):
    def reload_from_disk(_):
        llm.collective_rpc("reload_weights")

    def reload_in_kernel_format(weights):
        options = {"weights_iterator": weights.items(), "is_checkpoint_format": False}
        with torch.no_grad():
            llm.collective_rpc("reload_weights", kwargs=options)

    def write_in_place(weights):
        for name, weight in llm.apply_model(sink_weights)[0].items():
            weight.data.copy_(weights[name])

    with engine(openpangu, enable_prefix_caching=False) as llm:
        right = {name: x.detach().clone() for name, x in llm.apply_model(sink_weights)[0].items()}
        for restore in (write_in_place, reload_in_kernel_format, reload_from_disk):
            write_in_place({name: weight.flip(0) for name, weight in right.items()})
            with pytest.raises(AssertionError, match="not close"):
                generate(llm, openpangu, PROMPT, new_tokens=1)
            restore(right)
            generate(llm, openpangu, PROMPT, new_tokens=2)
