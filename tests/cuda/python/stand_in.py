"""Stands in for PyTorch's CUDA side, over the emulator.

A "CUDA tensor" is a CPU tensor whose storage came from `.cuda()`, `torch.empty(device="cuda")` or
`torch.empty_like`. The results of PyTorch's other operators do not count, so the tests move every
input themselves.
"""

import contextlib
import ctypes
import time

import torch

_DL_CUDA = 2
_storages = {}
_streams = []
emulator = None


def _is_on_gpu(tensor):
    return tensor.untyped_storage()._cdata in _storages


def _claim(tensor):
    storage = tensor.untyped_storage()
    _storages[storage._cdata] = storage
    return tensor


class Stream:
    def __init__(self):
        self.cuda_stream = emulator.splitfuse_test_make_stream()

    def wait_stream(self, other):
        """Work has run by the time that it is queued."""


class _DefaultStream(Stream):
    def __init__(self):
        self.cuda_stream = 0


class Event:
    def __init__(self, enable_timing):
        self._time = None

    def record(self):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end._time - self._time)


class CUDAGraph:
    def replay(self):
        emulator.splitfuse_test_replay(self.handle, ctypes.c_void_p(_streams[-1].cuda_stream))


@contextlib.contextmanager
def stream(chosen):
    _streams.append(chosen)
    try:
        yield
    finally:
        _streams.pop()


@contextlib.contextmanager
def graph(captured):
    with stream(Stream()):
        handle = ctypes.c_void_p(_streams[-1].cuda_stream)
        emulator.splitfuse_test_begin_capture(handle)
        try:
            yield
        finally:
            captured.handle = ctypes.c_void_p(emulator.splitfuse_test_end_capture(handle))


def install(extension):
    global emulator
    emulator = extension
    for name in ("make_stream", "end_capture", "last_stream"):
        getattr(emulator, f"splitfuse_test_{name}").restype = ctypes.c_void_p
    emulator.splitfuse_test_run_at_once()
    _streams.append(_DefaultStream())

    plain_empty, plain_empty_like, plain_export = torch.empty, torch.empty_like, torch.to_dlpack
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def empty(*sizes, device="cpu", **options):
        if torch.device(device or "cpu").type != "cuda":
            return plain_empty(*sizes, device=device, **options)
        return _claim(plain_empty(*sizes, **options))

    def empty_like(tensor, **options):
        made = plain_empty_like(tensor, **options)
        return _claim(made) if _is_on_gpu(tensor) else made

    def to_dlpack(tensor):
        capsule = plain_export(tensor)
        if _is_on_gpu(tensor):
            # A DLTensor starts with its address, and then its device's type and index.
            ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8).value = _DL_CUDA
        return capsule

    torch.empty, torch.empty_like, torch.to_dlpack = empty, empty_like, to_dlpack
    torch.Tensor.__dlpack_c_exchange_api__ = None  # It would report the true device.
    torch.Tensor.cuda = lambda self: self if _is_on_gpu(self) else _claim(self.clone())
    torch.Tensor.cpu = lambda self: self.clone() if _is_on_gpu(self) else self
    torch.Tensor.is_cuda = property(_is_on_gpu)
    torch.Tensor.is_cpu = property(lambda self: not _is_on_gpu(self) and not self.is_meta)
    for each in (Stream, Event, CUDAGraph, stream, graph):
        setattr(torch.cuda, each.__name__, each)
    torch.cuda.current_stream = lambda device=None: _streams[-1]
    torch.cuda.synchronize = lambda: None
    torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_name = lambda: "the emulator"
