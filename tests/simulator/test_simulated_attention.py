"""The stand-ins for fused attention, under torch's own choice of kernel."""

import pytest
import torch
from torch.nn import functional as F

from rngparity import simulator

pytestmark = pytest.mark.usefixtures("on_simulated_device")
every_kernel = pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])


def attend(kind, *operands, **options):
    # Tests travel to the device's process with their globals, and this enum cannot be pickled.
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, f"{kind.upper()}_ATTENTION")):
        return F.scaled_dot_product_attention(*operands, **options)


def operands(device="cuda", dtype=torch.float16):
    values = torch.randn(3, 2, 2, 16, 16, generator=torch.Generator().manual_seed(1)).half()
    return [each.to(device, dtype).requires_grad_() for each in values]


@every_kernel
@pytest.mark.parametrize("is_causal", [False, True])
def test_values_and_gradients_are_those_of_the_cpu(kind, is_causal):
    fused, plain = operands(), operands("cpu", torch.float64)
    got, expected = (
        attend(kind, *fused, is_causal=is_causal),
        F.scaled_dot_product_attention(*plain, is_causal=is_causal),
    )
    assert kind in got.grad_fn.name().lower()
    results = [
        (y, *torch.autograd.grad(y.sin().sum(), given)) for y, given in ((got, fused), (expected, plain))
    ]
    torch.testing.assert_close(*results, check_device=False, check_dtype=False, rtol=5e-3, atol=5e-3)


@every_kernel
def test_backward_has_forwards_mask_which_is_marked(kind):
    query, key, _ = operands()
    value = torch.eye(16, device="cuda", dtype=torch.float16).repeat(2, 2, 1, 1).requires_grad_()
    weights = attend(kind, query, key, value, dropout_p=0.5)
    assert simulator.take_unmodelled_draws() == [f"_scaled_dot_product_{kind}_attention"]
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert not attend(kind, query, key, value, dropout_p=0.5).equal(weights)
    (gradient,) = torch.autograd.grad(weights, value, value.detach())
    torch.testing.assert_close(gradient, weights.mT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, bias: (x.mT.contiguous().mT, bias), "last dimension must be contiguous"),
        (lambda x, bias: (x.double(), None), "does not support torch.float64"),
        (lambda x, bias: (x, bias.contiguous()), "attn_bias is not correctly aligned"),
    ],
)
def test_the_real_kernels_refusals(change, message):
    def kernel(x, bias):
        return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, bias, False)[0]

    x, bias = torch.ones(1, 2, 5, 8, device="cuda"), torch.zeros(1, 2, 5, 8, device="cuda")[..., :5]
    assert kernel(x, bias).equal(x)
    with pytest.raises(RuntimeError, match=message):
        kernel(*change(x, bias))
