"""Attention with a given dropout mask, and its gradient, in plain ops. The fused kernels compute these."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Attention:
    """One call of a fused kernel, on tensors of the shape (batch, heads, length, width).

    Attributes:
        mask: What dropout keeps, of the shape (batch, heads, queries, keys), or None for no dropout.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output and each row's log-sum-exp, in float32 or wider."""
        weights, totals = self._weights()
        return self._dropped(weights) @ self._for_each_head(self.value), totals

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the query, the key, the value and the scores."""
        weights, grad = self._weights()[0], _wide(grad)
        of_weights = self._dropped(grad @ self._for_each_head(self.value).mT)
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        of_query = of_scores @ self._for_each_head(self.key) * self._scale
        of_key, of_value = of_scores.mT @ _wide(self.query) * self._scale, self._dropped(weights).mT @ grad
        of_key, of_value = (each.unflatten(1, (self.key.size(1), -1)).sum(2) for each in (of_key, of_value))
        return of_query, of_key, of_value, of_scores

    @property
    def _scale(self) -> float:
        return float(self.query.size(-1) ** -0.5) if self.scale is None else self.scale

    def _for_each_head(self, tensor: Tensor) -> Tensor:
        """Several query heads may share one of keys and values."""
        return _wide(tensor).repeat_interleave(self.query.size(1) // tensor.size(1), 1)

    def _dropped(self, weights: Tensor) -> Tensor:
        return weights if self.mask is None else weights * self.mask / (1 - self.dropout_p)

    def _weights(self) -> tuple[Tensor, Tensor]:
        scores = _wide(self.query) @ self._for_each_head(self.key).mT * self._scale
        if self.bias is not None:
            scores = scores + self.bias
        if self.is_causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(future, -math.inf)
        is_blind = scores.amax(-1, keepdim=True) == -math.inf  # such a row gives zeros, not NaN
        scores = scores.masked_fill(is_blind, 0.0)
        return scores.softmax(-1).masked_fill(is_blind, 0.0), scores.logsumexp(-1)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
