"""The encoder workloads: no causality, and splitfuse behind the SDPA drop-in."""

from dataclasses import replace

import pytest
import torch

import splitfuse as sf
from oracle import assert_close, attend
from splitfuse.bench import ours
from splitfuse.bench.case import Case, Request
from splitfuse.bench.contender import RefusedError
from splitfuse.bench.inputs import make_inputs, spans
from splitfuse.bench.peers import PEERS, load_peers
from splitfuse.bench.reference import Reference

PADDED = Case((Request(40, 40), Request(40, 23), Request(33, 50)), 2, 2, 64, causal=False)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_the_reference_and_splitfuse_agree_with_the_oracle(monkeypatch, layout):
    monkeypatch.setenv("SPLITFUSE_SDPA", "force")
    inputs = make_inputs(replace(PADDED, layout=layout))
    parts = [(inputs.q[tokens], inputs.k[keys], inputs.v[keys]) for tokens, keys in spans(PADDED)]
    expected = torch.cat([torch.as_tensor(attend(*part, causal=False)[0]) for part in parts])
    assert Reference(inputs).error(expected) < 1e-12
    sf.reset_stats()
    run = ours.prepare(inputs, copies=1)
    assert_close(run.output(run.calls[0]()), expected)
    assert sf.stats() and "pytorch" not in sf.stats()


def test_the_work_is_that_of_the_visible_keys():
    assert PADDED.operations == 4 * 2 * 64 * (40 * 40 + 40 * 23 + 33 * 50)


@pytest.mark.parametrize("change", [{"window": 8}, {"kv_dtype": "int8"}], ids=str)
def test_options_that_sdpa_lacks_are_refused(change):
    with pytest.raises(ValueError, match="an encoder takes no"):
        replace(PADDED, **change)


@pytest.mark.parametrize("name", PEERS)
def test_every_form_of_a_peer_is_right(name):
    peers, missing = load_peers([name])
    if missing:
        pytest.skip(missing[name])
    try:
        forms = peers[name].forms(PADDED)
    except RefusedError as refusal:
        pytest.skip(str(refusal))
    inputs = make_inputs(PADDED)
    for form in forms.values():
        run = form(inputs, 1)
        assert Reference(inputs).error(run.output(run.calls[0]())) < 0.02
