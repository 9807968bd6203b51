"""`KVCache.save` and `load`."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import splitfuse as sf
from splitfuse._formats import FORMATS

# Files that earlier releases wrote. Add to them, and never write one again.
SAVED = Path(__file__).parent / "saved_caches"
CHECKSUM = slice(37, 45)


def center(dim):
    return np.linspace(-2, 2, 2 * dim, dtype=np.float32).reshape(2, dim)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def owned(dtype, dim=32, **options):
    return lambda: sf.KVCache(3, 1, 2, dim, dtype, **options)


CACHES = {name: owned(name) for name in FORMATS} | {
    "mixed": owned("int8", value_dtype="int4", value_dim=16, rotate=True, key_center=center(32)),
    "rotated-80": owned("int4", 80, value_dim=96, rotate=True),
    "rotated-odd": owned("float16", 7, value_dim=20, rotate=True),
    "static": owned("int8", 8, key_scale=[[0.1], [0.2]], key_offset=3.0, value_scale=0.05),
    "static-fp8": owned("float8_e4m3fn", 8, key_scale=0.5, value_scale=[[2.0], [0.25]]),
    "latent": owned(
        "int8", 24, value_dim=16, values_in_keys=True, rotate=True, key_center=center(24)
    ),
    "static-latent": owned("int8", 8, value_dim=6, values_in_keys=True, key_scale=0.1),
    "tokens-first": lambda: sf.KVCache.wrap(
        zeros(3, 4, 2, 6), zeros(3, 4, 2, 9)[::-1, ..., :5], "NHD", key_rope=zeros(3, 4, 2, 2)
    ),
    "strided-scales": lambda: sf.KVCache.wrap(
        *zeros(2, 3, 4, 2, 8, dtype="int8"),
        "NHD",
        key_scale=zeros(3, 4, 2).transpose(0, 2, 1),
        value_scale=0.1,
    ),
    "packed": lambda: sf.KVCache.wrap(zeros(5, 2, 8), zeros(5, 2, 8), "NHD"),
}


def slots_of(cache):
    return np.arange(cache.num_pages * cache.page_size)


def contents(cache):
    return np.concatenate(cache.read(slots_of(cache)), axis=-1)


def fill(cache, seed=0, latent=False):
    rng, slots = np.random.default_rng(seed), slots_of(cache)
    k, v = (
        rng.standard_normal((len(slots), cache.num_kv_heads, dim), np.float32)
        for dim in (cache.head_dim, cache.value_dim)
    )
    cache.write(k, None if latent else v, slots)
    return cache


def filled(kind, seed=0):
    return fill(CACHES[kind](), seed, "latent" in kind)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def rewrite(path, change):
    """Changes the header, and makes the checksum right again."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    data = bytearray(len(text).to_bytes(8, "little") + text + data[end:])
    data[CHECKSUM] = b"%08x" % zlib.crc32(data[CHECKSUM.stop :])
    path.write_bytes(data)


def run(program, *arguments):
    command = [sys.executable, "-c", "import resource, sys, splitfuse as sf\n" + program]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_comes_back_with_the_same_bits(kind, path, rng):
    cache = filled(kind)
    cache.save(path)
    loaded = sf.KVCache.load(path)
    for name in ("geometry", "dtype", "value_dtype", "num_bytes", "rotate", "key_center"):
        np.testing.assert_equal(getattr(loaded, name), getattr(cache, name))
    np.testing.assert_array_equal(contents(loaded), contents(cache))

    length = len(slots_of(cache))
    q = rng.standard_normal((2, 4, cache.head_dim), np.float32)
    batch = sf.Batch([2], [length], None if cache.geometry.packed else [[2, 0, 1]])
    np.testing.assert_equal(*(sf.attention(q, c, batch, return_lse=True) for c in (loaded, cache)))
    fill(loaded, 1, "latent" in kind)
    np.testing.assert_array_equal(contents(loaded), contents(filled(kind, 1)))


@pytest.mark.parametrize("pages", [[2, 0, 2, 1], [1]])
@pytest.mark.parametrize("kind", ["mixed", "static", "latent", "tokens-first", "strided-scales"])
def test_the_listed_pages_are_saved_in_their_order(kind, pages, path):
    cache = filled(kind)
    cache.save(path, pages)
    by_page = np.split(contents(cache), 3)
    expected = np.concatenate([by_page[page] for page in pages])
    np.testing.assert_array_equal(contents(sf.KVCache.load(path)), expected)


def test_broadcast_and_read_only_arrays_are_saved(path, rng):
    keys = np.broadcast_to(rng.integers(-9, 9, (1, 2, 4, 8), np.int8), (3, 2, 4, 8))
    scales = {"key_scale": zeros(1, 2, 1) + 0.5, "value_scale": rng.random((3, 1, 4), np.float32)}
    cache = sf.KVCache.wrap(keys, keys[..., :4], **scales)
    cache.save(path, [1, 2])
    np.testing.assert_array_equal(contents(sf.KVCache.load(path)), contents(cache)[4:])


def test_a_cache_of_many_chunks_comes_back(path):
    cache = fill(sf.KVCache(37, 31, 3, 80, "float32", value_dtype="int8"))
    cache.save(path)
    np.testing.assert_array_equal(contents(sf.KVCache.load(path)), contents(cache))


@pytest.mark.parametrize("kind", CACHES)
def test_the_safetensors_library_opens_it(kind, path):
    cache = filled(kind)
    cache.save(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert (metadata["content"], metadata["version"]) == ("splitfuse.KVCache", "1")
    assert int(metadata["checksum"], 16) == zlib.crc32(path.read_bytes()[CHECKSUM.stop :])
    assert arrays["keys"].dtype == (
        torch.uint8 if cache.dtype in ("int4", "q4_0", "q8_0") else getattr(torch, cache.dtype)
    )
    arrays.setdefault("values", arrays["keys"][..., : int(metadata["value_dim"])])
    formats = {name: metadata[name] for name in ("dtype", "value_dtype")}
    wrapped = sf.KVCache.wrap(**arrays, **formats, rotate=metadata["rotation"] == "hadamard")
    np.testing.assert_array_equal(contents(wrapped), contents(cache))


def test_the_files_of_earlier_releases_keep_their_meaning():
    expected = np.load(SAVED.with_suffix(".npz"))
    assert {f"v1-{name}.safetensors" for name in FORMATS} < set(expected)
    assert set(expected) == {file.name for file in SAVED.iterdir()}
    for name, numbers in expected.items():
        is_pickle = name.endswith(".pickle")
        file = SAVED / name
        cache = pickle.loads(file.read_bytes()) if is_pickle else sf.KVCache.load(file)
        np.testing.assert_allclose(contents(cache), numbers, rtol=0, atol=1e-5, err_msg=name)


def test_every_truncation_and_every_changed_byte_is_refused(path):
    filled("mixed").save(path)
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for index, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << index % 8]), index)
            with pytest.raises(
                ValueError, match="cannot load .*cache.safetensors: (it|the tensor)"
            ):
                sf.KVCache.load(path)
            os.pwrite(file.fileno(), bytes([byte]), index)
        os.pwrite(file.fileno(), b"\0", len(whole))
        with pytest.raises(ValueError, match=f"damaged: it has {len(whole) + 1} bytes"):
            sf.KVCache.load(path)
        for length in reversed(range(len(whole))):
            file.truncate(length)
            with pytest.raises(ValueError, match="cut short"):
                sf.KVCache.load(path)


def metadata(**entries):
    return lambda header: header["__metadata__"].update(entries)


def renamed(old, new):
    def change(header):
        entries = [(new if name == old else name, entry) for name, entry in header.items()]
        header.clear()
        header.update(entries)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (metadata(version="2", dtype="int2"), "has version 2, but .* only up to version 1"),
        (metadata(content="splitfuse.PagedCache"), "holds a splitfuse.PagedCache, not a"),
        (metadata(dtype="int2"), "dtype is 'int2'"),
        (metadata(dtype="float16"), "keys is I8, but must be F16"),
        (metadata(rotation="givens"), "rotation is 'givens'"),
        (metadata(num_pages="4"), r"keys has shape \[3, 2, 1, 32\]"),
        (metadata(head_dim="16"), "keys of size 32 .* says 16"),
        (metadata(page_size="one"), "page_size is 'one'"),
        (renamed("key_center", "key_codebook"), "unknown tensor 'key_codebook'"),
        (renamed("keys", "key_rope"), "no tensor 'keys'"),
    ],
)
def test_what_this_release_cannot_understand_is_refused(path, change, cause):
    filled("mixed").save(path)
    rewrite(path, change)
    with pytest.raises(ValueError, match=cause):
        sf.KVCache.load(path)


def test_other_files_are_refused(path):
    save_file({"wéight": zeros(2, 2)}, path, {"note": "naïve\n"})
    with pytest.raises(ValueError, match="holds tensors, but no splitfuse.KVCache"):
        sf.KVCache.load(path)
    path.write_bytes(pickle.dumps(filled("int8")))
    with pytest.raises(ValueError, match="no safetensors file"):
        sf.KVCache.load(path)


def test_a_claim_of_a_terabyte_is_refused_within_a_gigabyte(path):
    sf.KVCache(1, 4, 2, 32, "float32", values_in_keys=True).save(path)

    def enlarge(header):
        header["__metadata__"]["num_pages"] = str(2**30)
        header["keys"] |= {"shape": [2**30, 4, 2, 32], "data_offsets": [0, 2**40]}

    rewrite(path, enlarge)
    program = "resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)); sf.KVCache.load(sys.argv[1])"
    message = run(program, path).stderr.splitlines()[-1]
    assert message.startswith("ValueError")
    assert "cut short" in message
    assert "describes 1099511628" in message


SAVE_A_LARGER_CACHE = """
import signal
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
sf.KVCache(64, 128, 2, 64, "float32").save(sys.argv[1])
"""


def test_a_full_disk_leaves_the_old_file(path):
    filled("int8").save(path)
    old = path.read_bytes()
    assert f"OSError: [Errno {errno.EFBIG}]" in run(SAVE_A_LARGER_CACHE, path, "SIG_IGN").stderr
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


KILLED_HALF_WAY = """
import os, signal, numpy as np
def die():
    os.kill(os.getpid(), signal.SIGKILL)
tensors = {"a": ("U8", [2**20], lambda: np.ones(2**20, np.uint8)), "b": ("U8", [1], die)}
sf._core.save_tensors(sys.argv[1], "test", 1, {}, tensors)
"""


@pytest.mark.parametrize(
    ("program", "cause"),
    [(SAVE_A_LARGER_CACHE, signal.SIGXFSZ), (KILLED_HALF_WAY, signal.SIGKILL)],
    ids=["at the limit", "half way"],
)
def test_a_killed_save_leaves_the_old_file(path, program, cause):
    filled("int8").save(path)
    old = path.read_bytes()
    assert run(program, path, "SIG_DFL").returncode == -cause
    assert path.read_bytes() == old


def test_a_save_keeps_links_and_permissions(path):
    link = path.with_name("link")
    link.symlink_to(path.name)
    filled("int8").save(link)
    path.chmod(0o600)
    filled("int4").save(os.fsencode(link))
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert sf.KVCache.load(str(path)).dtype == "int4"


def test_bad_paths_and_pages_are_named(path):
    cache, pipe = filled("int8"), path.with_name("pipe")
    os.mkfifo(pipe)
    for use in (cache.save, sf.KVCache.load):
        with pytest.raises(FileNotFoundError) as error:
            use(path / "caf\udce9")
        assert error.value.filename == str(path / "caf\udce9")
        with pytest.raises(IsADirectoryError):
            use(path.parent)
        with pytest.raises(ValueError, match="ordinary file"):
            use(pipe)
        with pytest.raises(ValueError, match="NUL"):
            use(f"{path}\0")
        with pytest.raises(TypeError):
            use(3)
    with pytest.raises(ValueError, match=r"pages\[1\] is 3, but must be from 0 to 2"):
        cache.save(path, [0, 3])
    with pytest.raises(ValueError, match="length of pages is 0"):
        cache.save(path, [])
    with pytest.raises(ValueError, match="packed"):
        filled("packed").save(path, [0])
    assert list(path.parent.iterdir()) == [pipe]
