"""Capture and replay, with the device's rules. Run by test_ascend_install.py."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from ascend_cases import Requests, int32, on_device

import splitfuse as sf

pytestmark = pytest.mark.usefixtures("torch_npu")


def capture(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=torch.npu.graph_pool_handle()):
        result = function()
    return graph, result


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_model_runs_only_on_replay(torch_npu, mode):
    layers = [torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)]
    model, calls = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(8)).eval().npu(), []
    tokens, steps = torch.zeros(4, dtype=torch.int64, device="npu"), torch.zeros((), device="npu")

    def forward():
        calls.append(torch.npu.is_current_stream_capturing())
        hidden = model(tokens).detach().T.reshape(4, 8).softmax(-1)
        total = torch.zeros(4, 8, device=hidden.device)
        total[[0, 2]] += torch.where(hidden > 0.1, hidden, 0)[1::2]
        steps.add_(1)
        return total + torch.tensor([1.0], device="npu").mul_(2)

    with mode():
        graph, out = capture(forward)
    alias = torch_npu._C._weak_ref_tensor(out)
    assert calls == [True] and steps.item() == 0 and out.isnan().all()
    for step in (1, 2):
        tokens.copy_(torch.randint(9, (4,)))
        graph.replay()
        assert len(calls) == step and steps.item() == 2 * step - 1
        assert torch.equal(alias, forward())
    assert calls == [True, False, False]


def test_host_values_are_frozen_and_device_tensors_are_bound_by_address():
    device, other = torch.zeros(2, 2, device="npu")
    host, array, numbers = torch.ones(2), np.ones(2), [1, 1]

    def forward():
        copies = [torch.as_tensor(x, device="npu") for x in (host, array, numbers)]
        return device + sum(copies) + torch.empty_like(device).copy_(host) + host[0].item()

    graph, out = capture(forward)
    host += 100
    array += 100
    numbers[0] = 100
    device += 10
    device.data = other + 1000  # The graph keeps the buffer that it was given.
    graph.replay()
    assert out.tolist() == [15, 15]


def test_a_buffer_that_moved_is_refused():
    x = torch.ones(2, device="npu")
    graph, _ = capture(lambda: x * 2)
    x.resize_(10000)
    with pytest.raises(RuntimeError, match="has moved"):
        graph.replay()
    torch.npu.synchronize()


def test_random_numbers_are_drawn_on_each_replay():
    graph, out = capture(lambda: torch.rand(8, device="npu"))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_a_call_that_only_the_real_kernel_takes():
    flags = torch.zeros(2, dtype=torch.uint8, device="npu")
    graph, out = capture(lambda: torch.where(flags, 5, -torch.ones(2, device="npu")))
    flags[1] = 1
    graph.replay()
    assert out.tolist() == [-1, 5]


def test_a_temporary_on_the_cpu_joins_the_device_when_it_is_written():
    x = torch.ones(2, device="npu")
    graph, out = capture(lambda: torch.ones(2, device="cpu").add_(x))
    graph.replay()
    graph.replay()
    assert out.tolist() == [2, 2]


HOST = torch.zeros(2, 1, 16)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.sum().item(), "item.* during graph capture"),
        (lambda x: bool(x.any()), "during graph capture"),
        (lambda x: x[: x.int().max()], "during graph capture"),
        (lambda x: torch.equal(x, x), "during graph capture"),
        (lambda x: x.tolist(), "tolist.* during graph capture"),
        (lambda x: x.numpy(), "numpy.* during graph capture"),
        (lambda x: x.cpu(), "cpu.* during graph capture"),
        (lambda x: sf.merge([x], [x[..., 0]]), "during graph capture"),
        (lambda x: torch.npu.synchronize(), "during graph capture"),
        (lambda x: capture(lambda: None), "during graph capture"),
        (lambda x: x[x > 0], "cannot be recorded"),
        (lambda x: HOST.copy_(x), "writes device values to a host tensor"),
        (lambda x: torch.ops.npu.npu_incre_flash_attention(HOST, HOST, HOST), "only host tensors"),
        (lambda x: torch.npu.graph_task_group_begin(None), "never ended"),
    ],
)
def test_a_failed_capture_leaves_nothing_behind(mistake, message):
    x, graph = torch.ones(2, 1, 16, device="npu"), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match=message), torch.npu.graph(graph):
        mistake(x.add_(1))
    assert not torch.npu.is_current_stream_capturing()
    assert (x + 1).sum().item() == 64 and not HOST.any()
    with pytest.raises(RuntimeError, match="nothing has been captured"):
        graph.replay()


def test_begin_end_and_reset():
    x, graph, pool = (
        torch.zeros(1, device="npu"),
        torch.npu.NPUGraph(),
        torch.npu.graph_pool_handle(),
    )
    for amount in (1, 10):
        graph.reset()
        with torch.npu.stream(torch.npu.Stream()):
            graph.capture_begin(pool=pool)
            x += amount
            graph.capture_end()
        graph.replay()
    assert x.item() == 11 and graph.pool() == pool
    with pytest.raises(RuntimeError, match="reset it first"):
        graph.capture_begin()
    with pytest.raises(NotImplementedError, match="auto_dispatch_capture"):
        torch.npu.graph(torch.npu.NPUGraph(), auto_dispatch_capture=True).__enter__()


@pytest.mark.parametrize("place", ["npu", "cpu"])
def test_lengths_follow_their_buffer_only_on_the_device(torch_npu, place):
    case, stale = Requests([1, 1], [40, 17]), Requests([1, 1], [40, 17])
    stale.k, stale.v = ([x[:3] for x in parts] for parts in (case.k, case.v))
    lengths = int32([3, 3]).to(place)
    arguments = on_device(case.atb(paged=True)) | {"context_lens": lengths}
    graph, _ = capture(lambda: torch_npu._npu_paged_attention(**arguments))
    lengths.copy_(int32(case.kv_lens))
    graph.replay()
    case.check(arguments["out"], (case if place == "npu" else stale).expect())


def test_a_list_of_lengths_cannot_come_from_the_device(torch_npu):
    arguments = on_device(Requests([1], [9]).fused("TND", actual_seq_lengths=int32([1])))
    for namespace in (torch_npu, torch.ops.npu):
        with pytest.raises(RuntimeError, match="during graph capture|actual_seq_lengths"):
            capture(lambda at=namespace: at.npu_fused_infer_attention_score(**arguments))


class Layers:
    """Two layers, in each of which a task group behind an event attends for a list of lengths."""

    def __init__(self, torch_npu):
        self.case = Requests([1, 1], [40, 17])
        self.arguments = on_device(self.case.fused("TND", "flat"))
        self.operator = torch_npu.npu_fused_infer_attention_score.out
        self.stream, self.groups = torch.npu.Stream(), []
        self.graph, self.results = capture(lambda: [self.layer(), self.layer()])

    def attend(self, out, lengths):
        arguments = self.arguments | {"actual_seq_lengths_kv": lengths}
        self.operator(**arguments, out=[out, torch.empty(1, device="npu")])

    def layer(self):
        stream, event = torch.npu.current_stream(), torch.npu.ExternalEvent()
        out = torch.empty_like(self.arguments["query"])
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        self.attend(out, [1, 1])
        self.groups.append((torch.npu.graph_task_group_end(stream), event, out))
        return -out

    def update(self, layer, lengths):
        handle, event, out = self.groups[layer]
        with torch.npu.stream(self.stream):
            torch.npu.graph_task_update_begin(self.stream, handle)
            self.attend(out, lengths)
            torch.npu.graph_task_update_end(self.stream)
            event.record(self.stream)

    def check(self, result, lengths):
        seen = self.case.expect(hidden=lambda r: torch.arange(40)[None] >= lengths[r])
        self.case.check(-result, seen)


@pytest.mark.parametrize("replay_first", [True, False])
def test_updates_before_or_after_the_replay(torch_npu, replay_first):
    layers = Layers(torch_npu)
    for lengths in ([40, 17], [5, 16]):
        if replay_first:
            layers.graph.replay()
        layers.update(0, np.array(lengths))
        layers.update(1, int32(lengths).npu())
        if not replay_first:
            assert not torch.npu.current_stream().tasks
            layers.graph.replay()
        for result in layers.results:
            layers.check(result, lengths)


def test_a_group_that_is_not_updated_keeps_its_last_lengths(torch_npu):
    layers = Layers(torch_npu)
    layers.update(0, [9, 9])
    assert layers.groups[0][2].isnan().all()  # The update did not run.
    for _ in range(2):
        layers.graph.replay()
        for _, event, _ in layers.groups:
            event.record()
        layers.check(layers.results[0], [9, 9])
        layers.check(layers.results[1], [1, 1])
        layers.groups[1][1].reset()


def test_what_would_hang_on_a_paused_replay_raises(torch_npu):
    layers, stream = Layers(torch_npu), torch.npu.current_stream()
    layers.graph.replay()
    layers.update(0, [4, 4])
    finished = stream.record_event()
    for wait in (
        torch.npu.synchronize,
        stream.synchronize,
        finished.synchronize,
        layers.graph.replay,
        layers.results[1].cpu,
        layers.results[1].sum().item,
    ):
        with pytest.raises(RuntimeError, match="replay is paused"):
            wait()
    layers.stream.synchronize()
    assert not stream.query() and not finished.query()
    layers.update(1, [4, 4])
    assert stream.query() and finished.query()
    layers.check(layers.results[1], [4, 4])


def test_later_work_on_the_stream_waits_for_a_paused_replay(torch_npu):
    layers, side = Layers(torch_npu), torch.npu.Stream()
    layers.graph.replay()
    copy = layers.results[1].clone()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        again = torch_npu.npu_scatter_nd_update(copy, int32([[-1]]), copy[:1])
    with ThreadPoolExecutor(1, initializer=torch.npu.set_device) as pool:
        list(pool.map(layers.update, (0, 1), [[7, 8]] * 2))
    layers.check(again, [7, 8])


def test_reset_ends_a_paused_replay(torch_npu):
    layers = Layers(torch_npu)
    layers.graph.replay()
    layers.graph.reset()
    torch.npu.synchronize()


def test_a_wrong_update_leaves_the_group_as_it_was(torch_npu):
    layers = Layers(torch_npu)
    handle, event, out = layers.groups[0]
    torch.npu.graph_task_update_begin(layers.stream, handle)
    out.zero_()
    with pytest.raises(RuntimeError, match="captured: .*npu_fused_infer_attention_score"):
        torch.npu.graph_task_update_end(layers.stream)
    torch.npu.graph_task_update_begin(layers.stream, handle)
    with pytest.raises(RuntimeError, match="never ended"):
        layers.graph.replay()
    event.record()
    layers.update(1, [2, 2])
    layers.graph.replay()
    layers.check(layers.results[0], [1, 1])


def test_the_python_of_a_device_kernel_runs_at_capture_alone():
    calls = []

    def kernel(x):
        calls.append(torch.npu.is_current_stream_capturing())
        return x + torch.ones(1, device="npu")

    library = torch.library.Library("captured", "DEF")
    library.define("add_one(Tensor x) -> Tensor")
    library.impl("add_one", kernel, "PrivateUse1")
    x = torch.zeros(1, device="npu")
    graph, out = capture(lambda: torch.ops.captured.add_one(x))
    x += 4
    graph.replay()
    assert (out.item(), calls) == (5, [True])


def test_the_example_in_the_docs():
    page = Path(__file__).parents[4] / "docs" / "ascend-device.md"
    (block,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(block, {})
