"""What `install()` provides besides the operators. Run by test_ascend_install.py."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ascend_cases import Requests

from splitfuse import ascend

pytestmark = pytest.mark.usefixtures("torch_npu")


def test_the_modules_import(torch_npu):
    assert importlib.import_module("torch_npu") is torch_npu
    assert importlib.import_module("torch_npu.npu") is torch.npu
    assert importlib.util.find_spec("omni_custom_ops") is not None
    assert torch.npu.is_available()


def test_every_operator_is_in_its_namespace(torch_npu):
    for name in ascend.__all__:
        operator = getattr(ascend, name)
        if namespace := getattr(operator, "namespace", None):
            schema = getattr(getattr(torch.ops, namespace), name).default._schema
            assert [a.name for a in schema.arguments] == list(operator.__signature__.parameters)
            assert namespace == "custom" or getattr(torch_npu, name) is operator


def test_torch_ops_has_the_out_form_and_the_same_errors():
    case = Requests([3, 5], [20, 9])
    arguments = case.fused("TND", "flat")
    overloads = torch.ops.npu.npu_fused_infer_attention_score
    out = torch.empty_like(arguments["query"])
    overloads.out(**arguments, out=[out, torch.empty(1)])
    case.check(out, case.expect())
    with pytest.raises(RuntimeError, match="must be cumulative"):
        overloads(**arguments | {"actual_seq_lengths": [3, 5]})


def test_atb_namespace():
    case = Requests([1, 1], [20, 9])
    arguments = case.atb(paged=True)
    assert torch.ops.atb._npu_paged_attention(**arguments) is None
    case.check(arguments["out"], case.expect())


def test_the_npu_is_the_cpu():
    ones = torch.ones(2)
    with torch.device("npu"):
        by_default = torch.ones(2)
    for tensor in (
        by_default,
        torch.ones(2, device="npu"),
        torch.ones(2, device=torch.device("npu:0"), pin_memory=True),
        torch.tensor([1.0, 1.0], device=torch.npu.current_device()),
        ones.npu(),
        ones.pin_memory().to("npu", non_blocking=True),
        ones.to(device="npu:1", dtype=torch.float16),
        ones.to(torch.device("npu"), torch.float16),
        torch.nn.LayerNorm(2).to("npu").npu().weight,
    ):
        assert (tensor.device.type, tensor.tolist()) == ("cpu", [1, 1])
    assert torch.device("npu", 0).type == "npu"
    assert torch.empty(1, device="meta").is_meta


def test_another_thread_sets_its_device_first():
    with ThreadPoolExecutor(1, initializer=torch.npu.set_device, initargs=[0]) as pool:
        assert pool.submit(torch.ones, 1, device="npu").result().item() == 1


def test_autograd_still_works():
    weight = torch.ones(2, device="npu", requires_grad=True)
    (weight * 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]


@pytest.mark.ascend(chip="310P", cann_version="8.2.RC1", strict=True)
def test_the_marker_chooses_chip_version_and_strictness(torch_npu):
    assert torch.version.cann == "8.2.RC1"
    assert "310P" in torch.npu.get_device_name()
    with pytest.raises(RuntimeError, match="310P needs FRACTAL_NZ"):
        torch_npu._npu_paged_attention(**Requests([1], [3]).atb(paged=True))


def test_the_marker_ends_with_its_test():
    assert torch.version.cann.startswith("8.3")
    assert "910B" in torch.npu.get_device_name()


def test_streams_and_events():
    main, side = torch.npu.current_stream(), torch.npu.Stream()
    start = main.record_event(torch.npu.Event(enable_timing=True))
    with torch.npu.stream(side):
        assert torch.npu.current_stream() is side
        side.wait_event(start)
        end = side.record_event()
    assert torch.npu.current_stream() is main
    assert end.query() and start.elapsed_time(end) >= 0


def test_an_update_must_repeat_the_captured_calls(torch_npu):
    stream = torch.npu.current_stream()
    torch.npu.graph_task_group_begin(stream)
    torch_npu._npu_paged_attention(**Requests([1], [3]).atb(paged=True))
    handle = torch.npu.graph_task_group_end(stream)
    torch.npu.graph_task_update_begin(stream, handle)
    with pytest.raises(RuntimeError, match="captured: .*_npu_paged_attention"):
        torch.npu.graph_task_update_end(stream)
    with pytest.raises(RuntimeError, match="no graph_task_group_begin"):
        torch.npu.graph_task_group_end(stream)


def test_what_is_out_of_scope_is_refused_by_name(torch_npu):
    with pytest.raises(NotImplementedError, match="make_graphed_callables is not supported"):
        torch.npu.make_graphed_callables(torch.relu, [])
    with pytest.raises(NotImplementedError, match="torch_npu.atb.npu_ring_mla is not supported"):
        torch_npu.atb.npu_ring_mla()
    assert not hasattr(torch_npu, "npu_mla_prolog")
