"""Device tensors, and the rest of `torch.npu`. Run by test_ascend_install.py."""

import copy
import gc
import importlib

import numpy as np
import pytest
import torch
from ascend_cases import Requests

pytestmark = pytest.mark.usefixtures("torch_npu")


def test_submodules_hold_the_same_objects():
    for module, names in (
        ("streams", ["Stream", "Event", "ExternalEvent"]),
        ("graphs", ["NPUGraph", "graph", "graph_pool_handle", "graph_task_update_begin"]),
    ):
        imported = importlib.import_module(f"torch_npu.npu.{module}")
        assert imported is getattr(torch.npu, module)
        assert all(getattr(imported, name) is getattr(torch.npu, name) for name in names)


def test_settings_change_no_result(torch_npu):
    case = Requests([3], [9])
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = True
    case.check(torch_npu.npu_fused_infer_attention_score(**case.fused("TND")), case.expect())


def test_memory_queries_count_device_tensors():
    free, total = torch.npu.mem_get_info()
    assert 0 < free <= total
    gc.collect()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    host = torch.zeros(1000)
    view = host.npu()[:10]
    assert torch.npu.memory_allocated() == before + 4000
    del view
    assert torch.npu.memory_allocated() == before
    assert torch.npu.max_memory_allocated() == before + 4000
    assert torch.npu.memory_stats()["allocated_bytes.all.peak"] == before + 4000


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.npu(),
        lambda x: x.to("npu", non_blocking=True),
        lambda x: x.to(device=torch.device("npu:1")),
        lambda x: x.to(torch.empty(1, device="npu").device),
        lambda x: x.to(torch.empty(1, device="npu")),
        lambda x: x.type_as(torch.empty(1, device="npu")),
        lambda x: torch.as_tensor(x, device="npu"),
    ],
)
def test_a_tensor_is_copied_only_when_it_changes_sides(move):
    host = torch.ones(3)
    device = move(host)
    back = [device.cpu(), device.to("cpu"), device.to(host)]
    host += 1
    device += 2
    assert (host.tolist(), device.tolist()) == ([2] * 3, [3] * 3)
    assert all(x.tolist() == [1] * 3 and not x.is_npu for x in back)
    assert device.is_npu and not host.is_npu
    assert move(device) is device and host.cpu() is host


def test_an_array_is_copied_too():
    array = np.ones(2)
    device = torch.as_tensor(array, device="npu")
    array += 1
    assert device.tolist() == [1, 1]


def test_views_and_results_stay_on_the_device(torch_npu):
    x, host = torch.ones(2, 2, 2, 2, device="npu"), torch.zeros(2, 2, 2, 2)
    with torch.device("npu"):
        by_default = torch.ones(1)
    for tensor in (
        by_default,
        x[0].mT,
        x.half() + host,
        *x.max(0),
        torch.cat([host, x]),
        x.new_zeros(1),
        copy.deepcopy(x),
        torch.zeros_like(host, device=x.device),
        torch.nn.Parameter(x),
        torch.nn.Linear(2, 2).npu().weight,
        torch.nn.Linear(2, 2).to(x.device, torch.float16).bias,
        torch.nn.Linear(2, 2).npu().to(torch.float16).bias,
        torch.nn.Linear(2, 2).to(x).bias,
        x.to(float),
        torch.vmap(torch.sin)(x),
        torch_npu._C._weak_ref_tensor(x),
        torch_npu.npu_rotary_mul(x, x, x),
        torch.ops.npu.npu_rotary_mul(x, x, x),
    ):
        assert tensor.is_npu
    for tensor in (
        host.copy_(x),
        host.view_as(x),
        torch.zeros_like(x, device="cpu"),
        torch.zeros(1, device=host.device),
        torch.nn.Linear(2, 2).npu().cpu().weight,
        torch_npu.npu_rotary_mul(host, host, host),
    ):
        assert not tensor.is_npu


def test_kernels_that_others_register_for_the_device():
    def for_the_device(x, out):
        out.copy_(x + torch.ones(1, device="npu"))
        assert (x * 2).is_npu

    library = torch.library.Library("others", "DEF")
    for name in ("device_only", "both", "neither"):
        library.define(f"{name}(Tensor x, Tensor(a!) out) -> ()")
    library.impl("device_only", for_the_device, "PrivateUse1")
    library.impl("both", for_the_device, "PrivateUse1")
    library.impl("both", lambda x, out: None, "CPU")
    x, out = torch.ones(2, 2, device="npu")
    torch.ops.others.both(x, out)
    assert out.tolist() == [1, 1]
    torch.ops.others.device_only(x, out)
    assert out.tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match="others.neither"):
        torch.ops.others.neither(x, out)
