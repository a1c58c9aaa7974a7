"""CUDA kernels whose CPU counterparts are missing, or take other arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rngparity.simulator.eager.host import host_view, run_on_host

aten = torch.ops.aten


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    storages: dict[int, Any] = {}
    host_view(target, storages).copy_(host_view(source, storages) if isinstance(source, Tensor) else source)
    return target


def _softmax(op: OpOverload, tensor: Tensor, dim: int, half_to_float: bool) -> Any:
    return run_on_host(op, tensor.float() if half_to_float else tensor, dim, False)


def _softmax_backward(
    op: OpOverload, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    return run_on_host(op, grad, output, dim, grad.dtype).to(input_dtype)


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, forget, candidate, emit], 1)


def _lstm_cell_backward(
    hidden_grad: Tensor | None,
    cell_grad: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, forget, candidate, emit = workspace.chunk(4, 1)
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    squashed = new_cell.tanh()
    total = _biased(aten.tanh_backward(hidden_grad * emit, squashed), cell_grad)
    grads = [
        aten.sigmoid_backward(total * candidate, admit),
        aten.sigmoid_backward(total * cell, forget),
        aten.tanh_backward(total * admit, candidate),
        aten.sigmoid_backward(hidden_grad * squashed, emit),
    ]
    gates_grad = torch.cat(grads, 1)
    return gates_grad, total * forget, gates_grad.sum(0) if has_bias else None


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], 1)


def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, hidden, hidden_new = workspace.chunk(5, 1)
    new_grad = aten.tanh_backward(grad * (1 - keep), new)
    reset_grad = aten.sigmoid_backward(new_grad * hidden_new, reset)
    keep_grad = aten.sigmoid_backward(grad * (hidden - new), keep)
    input_grad = torch.cat([reset_grad, keep_grad, new_grad], 1)
    hidden_grad = torch.cat([reset_grad, keep_grad, new_grad * reset], 1)
    bias_grads = (input_grad.sum(0), hidden_grad.sum(0)) if has_bias else (None, None)
    return input_grad, hidden_grad, grad * keep, *bias_grads


def _biased(tensor: Tensor, bias: Tensor | None) -> Tensor:
    return tensor if bias is None else tensor + bias


def _decomposed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table[op](*args, **kwargs)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "copy_": _copy,
    "_softmax": partial(_softmax, aten._softmax.default),
    "_log_softmax": partial(_softmax, aten._log_softmax.default),
    "_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data.default),
    "_log_softmax_backward_data": partial(_softmax_backward, aten._log_softmax_backward_data.default),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_fused_rms_norm": partial(_decomposed, aten._fused_rms_norm.default),
    "_fused_rms_norm_backward": partial(_decomposed, aten._fused_rms_norm_backward.default),
}
