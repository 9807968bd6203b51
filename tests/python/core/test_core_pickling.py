import copy
import io
import pickle

import numpy as np
import pytest
import torch
from core_support import Case

import splitfuse as sf
from splitfuse.distributed import Grid


def saved_by_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(params=[copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_by_torch])
def clone(request):
    return request.param


def test_plain_values(clone):
    values = [
        sf.Shard(1, 3, 2),
        sf.CacheGeometry(1, 7, 2, 24, 16, packed=True),
        Grid(2, 2, tp=4, interleave=8),
        sf.AttentionState(2),
    ]
    assert clone(values) == values


def contents(cache):
    return np.concatenate(cache.read(np.arange(cache.num_pages * cache.page_size)), axis=-1)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


CACHES = {
    "bfloat16": lambda: sf.KVCache(3, 4, 2, 8, "bfloat16", value_dim=6),
    "int8": lambda: sf.KVCache(3, 4, 2, 8, "int8"),
    "static": lambda: sf.KVCache(
        3, 4, 2, 8, "int8", key_scale=[[0.1], [0.2]], key_offset=3.0, value_scale=0.05
    ),
    "latent": lambda: sf.KVCache(3, 4, 2, 8, "int8", value_dim=6, values_in_keys=True),
    "static latent": lambda: sf.KVCache(
        3, 4, 2, 8, "int8", value_dim=6, values_in_keys=True, key_scale=0.1
    ),
    "tokens first": lambda: sf.KVCache.wrap(
        ones(3, 4, 2, 6), ones(3, 4, 2, 9)[::-1, ..., :5], "NHD", key_rope=ones(3, 4, 2, 2)
    ),
    "mixed": lambda: sf.KVCache(3, 4, 2, 8, "float16", value_dtype="int8"),
    "packed": lambda: sf.KVCache.wrap(ones(12, 2, 8), ones(12, 2, 8), "NHD"),
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_comes_back_whole_and_apart(clone, rng, kind):
    cache = CACHES[kind]()

    def fill(target, seed):
        k = np.random.default_rng(seed).standard_normal((12, 2, 8), np.float32)
        v = None if "latent" in kind else -k[..., : cache.value_dim]
        target.write(k, v, np.arange(12))

    fill(cache, 1)
    before, twin = contents(cache), clone(cache)
    assert (twin.geometry, twin.dtype) == (cache.geometry, cache.dtype)
    assert twin.num_bytes == cache.num_bytes
    np.testing.assert_array_equal(contents(twin), before)
    fill(twin, 2)
    np.testing.assert_array_equal(contents(cache), before)
    fill(cache, 2)
    np.testing.assert_array_equal(contents(twin), contents(cache))


def test_a_step_in_tensors_attends_alike(clone, rng):
    case = Case(rng, framework="torch", dtype="bfloat16")
    cache, batch = clone((case.cache, case.batch))
    expected = sf.attention(case.q, case.cache, case.batch)
    assert torch.equal(sf.attention(case.q, cache, batch), expected)
    assert isinstance(cache.read([0])[0], torch.Tensor)


def described(step):
    names = ("page_table", "positions", "slots", "page_copies", "state_reads", "state_writes")
    arrays = [getattr(step, name) for name in names] + [step.batch.parents, step.batch.kv_lens]
    return [np.asarray(array).tolist() for array in arrays], step.batch.shard


def test_an_allocator_goes_on_as_the_original_does(clone):
    sequences = sf.Sequences(
        12, 2, shard=sf.Shard(1, 2), conv_width=3, num_state_rows=64, state_interval=4
    )
    prompt = list(range(100, 114))
    first, second = sequences.add(), sequences.add()
    sequences.extend([first, second], [14, 5])
    sequences.keep_prefix(first, prompt)
    sequences.free(first)
    tree = sequences.extend([second], [3], [-1, -1, 1])
    assert described(clone(tree)) == described(tree)

    def go_on(allocator):
        copies = clone(allocator.accept([second], [2]))
        third, fourth = allocator.add(prompt), allocator.add()
        assert allocator.length(third) == 12
        steps = [allocator.extend([second, third], [1, 2])]
        allocator.free(third)
        steps.append(allocator.extend([fourth], [32]))  # Takes some of the kept pages.
        moves = [copies.sources.tolist(), copies.targets.tolist(), copies.target_shards.tolist()]
        return third, moves, [*map(described, steps)], allocator.find_prefix(prompt)

    assert go_on(clone(sequences)) == go_on(sequences)


# One sequence of three tokens in pages of two, kept as a prefix.
SEQUENCES_V1 = [
    2, 0, 1, 1, 2, 536870912, 0, 0, 2, 4, 2, 2, 1, 1, -1, -1, 1, 1, 1, -1, -1, 0, -1, -1, 0, 0, 0,
    -1, -1, 1, 1, 3, 0, 7, 8, 1, 0, 0, 0, 1, 1, 0, 3, 0, 2, 0, 1, 0, 0, 0,
]  # fmt: skip


def test_states_of_the_first_version_keep_opening():
    def restored(cls, *state):
        value = cls.__new__(cls)
        value.__setstate__(state)
        return value

    assert restored(sf.Shard, 1, 1, 3, 2) == sf.Shard(1, 3, 2)
    keys, values = (([1, 1, 1, 1], np.float32(x).tobytes()) for x in (5, 7))
    unscaled = (None, None)
    cache = restored(
        sf.KVCache, 1, "float32", "float32", False, False, 1, keys, None, values, *[unscaled] * 2
    )
    assert contents(cache).tolist() == [[[5, 7]]]
    sequences = restored(sf.Sequences, 1, SEQUENCES_V1)
    assert (sequences.length(0), sequences.find_prefix([7, 8, 9])) == (3, 2)
    with pytest.raises(ValueError, match="later release"):
        restored(sf.Shard, 2, 1, 3, 2)
    with pytest.raises(ValueError, match="cut short"):
        restored(sf.Sequences, 1, SEQUENCES_V1[:-1])
