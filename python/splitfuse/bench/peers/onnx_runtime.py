"""ONNX Runtime's GroupQueryAttention in float32, with the past and the present in one buffer.

That is always causal, so an encoder gets MultiHeadAttention.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..case import Case
from ..contender import Call, Form, RefusedError, Run, in_turn
from ..inputs import Inputs, spans
from .dense import Block, dense_blocks, require_no_prefix

_Names = tuple[str, ...]

_FLOAT_INPUTS = ("query", "key", "value", "past_key", "past_value")
_INT_INPUTS = ("seqlens_k", "total_sequence_length")
_OUTPUTS = ("output", "present_key", "present_value")


class OnnxRuntime:
    def __init__(self) -> None:
        self._runtime = importlib.import_module("onnxruntime")
        self._onnx = importlib.import_module("onnx")
        self._runtime.disable_telemetry_events()
        self.version = self._runtime.__version__

    def forms(self, case: Case) -> Mapping[str, Form]:
        require_no_prefix(case)
        if case.v_dim != case.head_dim:
            raise RefusedError("needs keys and values of one size")
        if case.window is not None:
            raise RefusedError("is not compared on windows")
        if not case.causal and case.group > 1:
            raise RefusedError("groups heads only in causal attention")
        return {"float32": self._prepare if case.causal else self._prepare_encoder}

    def _prepare_encoder(self, inputs: Inputs, copies: int) -> Run:
        case, names = inputs.case, (_FLOAT_INPUTS[:3], (), _OUTPUTS[:1])
        session = self._session("MultiHeadAttention", *names, num_heads=case.q_heads)
        out, calls = torch.zeros(inputs.q.shape), []
        for _ in range(copies):
            blocks = dense_blocks(inputs, torch.float32)
            outs = out.split([len(block.q) * block.q.shape[2] for block in blocks])
            parts = []
            for (q, k, v), rows in zip(blocks, outs, strict=True):
                arrays = [q.transpose(1, 2).flatten(2), k, v, rows.view(len(q), q.shape[2], -1)]
                parts.append(self._bound(session, sum(names, ()), arrays))
            calls.append(in_turn(parts))
        return Run(calls, lambda _: out)

    def _prepare(self, inputs: Inputs, copies: int) -> Run:
        heads = {"num_heads": inputs.case.q_heads, "kv_num_heads": inputs.case.kv_heads}
        session = self._session(
            "GroupQueryAttention", _FLOAT_INPUTS, _INT_INPUTS, _OUTPUTS, **heads
        )
        out = torch.zeros(inputs.q.shape)
        calls = []
        for _ in range(copies):
            requests, parts = iter(spans(inputs.case)), []
            for block in dense_blocks(inputs, torch.float32):
                # It takes several new tokens after a past only from one request at a time.
                size = len(block.q) if block.q.shape[2] in (1, block.k.shape[2]) else 1
                for part in zip(*(each.split(size) for each in block), strict=True):
                    members = [next(requests).tokens for _ in range(size)]
                    rows = out[members[0].start : members[-1].stop]
                    parts.append(self._call(session, Block(*part), rows))
            calls.append(in_turn(parts))
        return Run(calls, lambda _: out)

    def _session(
        self, operator: str, floats: _Names, ints: _Names, outputs: _Names, **attributes: int
    ) -> Any:
        helper, types = self._onnx.helper, self._onnx.TensorProto

        def declare(names: _Names, element: int) -> list[Any]:
            return [helper.make_tensor_value_info(name, element, None) for name in names]

        node = helper.make_node(
            operator, floats + ints, outputs, domain="com.microsoft", **attributes
        )
        inputs = declare(floats, types.FLOAT) + declare(ints, types.INT32)
        graph = helper.make_graph([node], "attention", inputs, declare(outputs, types.FLOAT))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Its errors arrive as exceptions too.
        # Its own pool of threads would otherwise spin while the next contender is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return self._runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def _call(self, session: Any, block: Block, out: Tensor) -> Call:
        requests, _, q_len, _ = block.q.shape
        kv_len = block.k.shape[2]
        arrays = [
            *(each[:, :, -q_len:].transpose(1, 2).flatten(2).clone() for each in block),
            block.k,
            block.v,
            torch.full((requests,), kv_len - 1, dtype=torch.int32),
            torch.tensor([kv_len], dtype=torch.int32),
            out.view(requests, q_len, -1),
            block.k,
            block.v,
        ]
        return self._bound(session, _FLOAT_INPUTS + _INT_INPUTS + _OUTPUTS, arrays)

    def _bound(self, session: Any, names: _Names, arrays: list[Tensor]) -> Call:
        wrap = self._runtime.OrtValue.ortvalue_from_numpy
        values = [wrap(each.contiguous().numpy()) for each in arrays]
        binding = session.io_binding()
        for name, value in zip(names, values, strict=True):
            bind = binding.bind_ortvalue_output if name in _OUTPUTS else binding.bind_ortvalue_input
            bind(name, value)
        return functools.partial(_run, session, binding, values)


def _run(session: Any, binding: Any, _memory: list[Any]) -> None:
    """The binding does not keep its arrays alive, so the call holds them."""
    session.run_with_iobinding(binding)
