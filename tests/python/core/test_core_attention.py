"""Every argument reaches the library, in both frameworks. The C++ tests cover the kernels."""

import numpy as np
import pytest
import torch
from core_support import FLOATS, FRAMEWORKS, Case, as_array, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import splitfuse as sf
from oracle import assert_close, assert_lse_close, attend, to_float64


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_results_are_right_and_of_the_querys_kind(rng, isa, framework, dtype):
    case = Case(rng, framework=framework, dtype=dtype)
    out, lse = sf.attention(case.q, case.cache, case.batch, return_lse=True)
    assert type(out) is type(lse) is type(case.q)
    assert out.dtype == case.q.dtype
    assert str(lse.dtype).endswith("float32")
    case.check(out, lse)


@st.composite
def cases_and_options(draw):
    lengths = draw(
        st.lists(st.tuples(st.integers(0, 40), st.integers(0, 90)), min_size=1, max_size=4)
    )
    num_kv_heads = draw(st.integers(1, 3))
    case = Case(
        np.random.default_rng(draw(st.integers(0, 2**32))),
        *zip(*lengths, strict=True),
        framework=draw(st.sampled_from(FRAMEWORKS)),
        dtype=draw(st.sampled_from(FLOATS)),
        page_size=draw(st.integers(1, 33)),
        num_q_heads=num_kv_heads * draw(st.integers(1, 3)),
        num_kv_heads=num_kv_heads,
        head_dim=draw(st.integers(1, 70)),
        value_dim=draw(st.integers(8, 70)),  # A narrow row can cancel to nothing.
    )
    scores = (len(case.q), case.num_q_heads, max(case.kv_lens))
    reach = st.none() | st.integers(0, 30)
    flags = st.lists(st.booleans(), min_size=len(lengths), max_size=len(lengths))
    groups = [
        {"scale": 0.2},
        {"softcap": 3.0},
        {"alibi_slopes": (case.rng.random(case.num_q_heads) / 8).astype("float32").tolist()},
        {"sink_logits": case.normal(case.num_q_heads)},
        {
            "sink_keys": case.normal(3, num_kv_heads, case.head_dim),
            "sink_values": case.normal(3, num_kv_heads, case.value_dim),
        },
        {"mask": as_array(case.rng.random(scores) < 0.8, case.framework)},
        {"bias": case.normal(scores[0], scores[2])},
        draw(
            st.fixed_dictionaries({"window": st.integers(1, 30)})
            | st.fixed_dictionaries({"window": st.tuples(reach, reach), "causal": flags})
            | st.just({"causal": False})
        ),
    ]
    chosen = [group for group in groups if draw(st.booleans())]
    return case, {name: value for group in chosen for name, value in group.items()}


@settings(max_examples=150)
@given(cases_and_options())
def test_options_work_together(drawn):
    case, options = drawn
    out, lse = sf.attention(case.q, case.cache, case.batch, return_lse=True, **options)
    case.check(out, lse, **options)

    planning = {name: options.pop(name) for name in ("causal", "window") if name in options}
    plan = sf.Plan(case.batch, case.cache.geometry, case.num_q_heads, **planning)
    np.testing.assert_array_equal(
        to_float64(plan.run(case.q, case.cache, **options)), to_float64(out)
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_strided_arrays_are_used_in_place(rng, framework):
    case = Case(rng, framework=framework)
    tokens, heads, dim = case.q.shape
    fused = case.normal(heads, 2 * tokens, dim + 5)
    q = fused.swapaxes(0, 1)[::2, :, 5:]
    q[...] = case.q
    room = case.normal(tokens, heads, 3 * case.value_dim)
    before = to_float64(room)
    out, lse = room[..., case.value_dim : -case.value_dim], case.normal(heads, tokens).T

    results = sf.attention(q, case.cache, case.batch, out=out, lse=lse, return_lse=True)

    assert results[0] is out and results[1] is lse
    case.check(out, lse)
    before[..., case.value_dim : -case.value_dim] = to_float64(out)
    np.testing.assert_array_equal(to_float64(room), before)


def test_negative_strides(rng):
    case = Case(rng)
    q = case.q[::-1, ::-1].copy()[::-1, ::-1]
    batch = sf.Batch(np.array(case.q_lens[::-1], "int32")[::-1], case.kv_lens, case.table)
    case.check(sf.attention(q, case.cache, batch))


def test_frameworks_mix(rng):
    case = Case(rng)
    batch = sf.Batch(torch.tensor(case.q_lens), range(4), [np.array(row) for row in case.table])
    batch.kv_lens[:] = case.kv_lens
    out = sf.attention(torch.from_numpy(case.q), case.cache, batch)
    assert isinstance(out, torch.Tensor)
    case.check(out)


@pytest.mark.parametrize("out_dtype", ["float32", np.float32, np.dtype("float32"), torch.float32])
def test_output_is_float32_on_request(rng, out_dtype):
    case = Case(rng, framework="torch", dtype="bfloat16")
    with torch.device("meta"):  # Results do not follow the default device.
        out = sf.attention(case.q, case.cache, case.batch, out_dtype=out_dtype)
    assert out.dtype == torch.float32
    case.check(out)


def test_lse_is_filled_without_being_returned(rng):
    case = Case(rng)
    lse = np.empty(case.q.shape[:2], "float32")
    case.check(sf.attention(case.q, case.cache, case.batch, lse=lse), lse)


def test_query_positions(rng):
    case = Case(rng)
    q_starts = [-2, 10, 0, 3]
    batch = sf.Batch(case.q_lens, case.kv_lens, case.table, q_starts=q_starts)
    case.check(sf.attention(case.q, case.cache, batch), q_starts=q_starts)


def test_packed_keys_need_no_table(rng):
    case = Case(rng)
    cache = sf.KVCache.wrap(case.k, case.v, "NHD")
    assert cache.geometry.packed
    case.check(sf.attention(case.q, cache, sf.Batch(case.q_lens, case.kv_lens)))


def test_left_padded_batch_in_heads_first_layout(rng):
    q, k, v = (normal(rng, 2, 3, 9, 16, framework="torch").transpose(1, 2) for _ in range(3))
    batch = sf.Batch([9, 9], [9, 5], kv_offsets=[0, 4])
    out = sf.attention(q, sf.KVCache.wrap(k, v, "NHD"), batch)
    for request, padding in enumerate([0, 4]):
        expected, _ = attend(q[request], k[request, padding:], v[request, padding:])
        assert_close(out[request], expected)


def test_new_keys_and_rotary_parts_lie_apart(rng):
    q, k, v = normal(rng, 3, 2, 24), normal(rng, 10, 1, 24), normal(rng, 10, 1, 8)
    cache = sf.KVCache.wrap(k[None, :7, :, :16], v[None, :7], "NHD", key_rope=k[None, :7, :, 16:])
    batch = sf.Batch([3], [10])
    parts = {"q_rope": q[..., 16:], "new_keys": k[7:], "new_values": v[7:]}
    expected, _ = attend(q, k, v)
    assert_close(sf.attention(q[..., :16], cache, batch, **parts), expected)
    plan = sf.Plan(batch, cache, 2, separate_new_kv=True)
    assert_close(plan.run(q[..., :16], cache, **parts), expected)


def test_a_draft_sees_only_its_branch(rng):
    q, k, v = normal(rng, 3, 1, 16), normal(rng, 7, 1, 16), normal(rng, 7, 1, 16)
    out = sf.attention(q, sf.KVCache.wrap(k, v, "NHD"), sf.Batch([3], [7], parents=[-1, 0, 0]))
    branch = [0, 1, 2, 3, 4, 6]
    assert_close(out[2:], attend(q[2:], k[branch], v[branch])[0])


def test_shared_prefixes(rng):
    q, k, v = normal(rng, 2, 1, 16), normal(rng, 3, 256, 1, 16), normal(rng, 3, 256, 1, 16)
    cache, batch = sf.KVCache.wrap(k, v, "NHD"), sf.Batch([1, 1], [512, 512], [[0, 1], [0, 2]])
    out = sf.attention(q, cache, batch, share_prefixes=True)
    assert_close(out[1:], attend(q[1:], np.concatenate(k[[0, 2]]), np.concatenate(v[[0, 2]]))[0])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_shards_merge_into_the_whole(rng, framework):
    q, k, v = (normal(rng, length, 2, 16, framework=framework) for length in (4, 11, 11))
    parts = []
    for index in range(3):
        shard = sf.Shard(index, 3, interleave=2)
        held = [shard.position(local) for local in range(shard.local_length(11))]
        assert {shard.owner(position) for position in held} == {index}
        cache = sf.KVCache.wrap(k[held][None], v[held][None], "NHD")
        parts.append(sf.attention(q, cache, sf.Batch([4], [11], shard=shard), return_lse=True))
    outs, lses = zip(*parts, strict=True)
    expected_out, expected_lse = attend(q, k, v)

    out, lse = sf.merge(outs, lses)
    assert type(out) is type(lse) is type(q)
    assert_close(out, expected_out)
    assert_lse_close(lse, expected_lse, "float32")

    narrow, _ = sf.merge(np.stack(outs), np.stack(lses), out_dtype="float16")
    assert narrow.dtype == np.float16
    assert_close(narrow, expected_out)

    sf.merge(outs, lses, out=outs[0], lse=lses[0])
    assert_close(outs[0], expected_out)
    assert_lse_close(lses[0], expected_lse, "float32")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_update_sees_changes_made_in_place(rng, framework):
    case = Case(rng, framework=framework)
    q_lens, kv_lens = (as_array([1, 1, 1, 1], framework, "int32") for _ in range(2))
    batch = sf.Batch(q_lens, kv_lens, case.table)
    assert batch.q_lens is q_lens and batch.parents is None
    plan = sf.Plan(batch, case.cache, case.num_q_heads, max_tokens=26)

    q_lens[:], kv_lens[:] = as_array(case.q_lens, framework), as_array(case.kv_lens, framework)
    assert (plan.num_tokens, batch.num_tokens) == (4, 26)
    causal = [True, False, True, False]
    plan.update(batch, causal=causal)
    case.check(plan.run(case.q, case.cache), causal=causal)

    q_lens[0] += 1
    with pytest.raises(ValueError, match="max_tokens"):
        plan.update(batch)
    assert (plan.num_requests, plan.num_tokens) == (4, 26)
    case.check(plan.run(case.q, case.cache), causal=causal)


def test_no_requests(rng):
    case = Case(rng)
    out, lse = sf.attention(case.q[:2], case.cache, sf.Batch([], [], []), return_lse=True)
    assert (out == 0).all() and (lse == -np.inf).all()
