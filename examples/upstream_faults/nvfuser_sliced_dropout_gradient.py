# nvfuser: values, miscompiled (gradients, alias, bfloat16, dropout, normal)
#
# the gradient of x0 is off by 12.85% of its scale
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import thunder
import torch


def program(x0):
    # x0: (72,) bfloat16 requires grad
    v1 = torch.randn_like(x0)
    v2 = v1 + x0
    v3 = v2[2:]
    v4 = torch.nn.functional.dropout(v3, 0.25)
    return (v4,)


def reference(x0, s1, s4):
    v1 = s1
    v2 = v1 + x0
    v3 = v2[2:]
    v4 = v3 * s4 / (1 - 0.25)
    return (v4,)


def gradients(outputs, inputs):
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    cotangents = [example(root.shape, at).to(root) for at, root in roots.items()]
    torch.autograd.backward(list(roots.values()), cotangents)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((72,), 3309278519).to("cuda", torch.bfloat16).requires_grad_()]
compiled = thunder.jit(program, executors=["nvfuser"])
torch.manual_seed(1353156150)
outputs = compiled(*args)

wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
s1 = wide[0].new_tensor(
    [
        1.09375,
        0.077636,
        -0.296875,
        -0.363281,
        -0.8125,
        -0.316406,
        -0.257812,
        -2.21875,
        -0.941406,
        0.150390,
        0.435546,
        1.375,
        0.628906,
        1.882812,
        0.316406,
        -0.984375,
        0.625,
        0.996093,
        -0.605468,
        0.140625,
        1.15625,
        -0.792968,
        0.298828,
        -0.410156,
        -0.202148,
        0.699218,
        -0.6875,
        -2.109375,
        0.84375,
        0.192382,
        -1.4375,
        0.289062,
        -0.644531,
        0.742187,
        -1.421875,
        0.675781,
        -1.265625,
        0.079589,
        0.8125,
        -0.707031,
        1.648437,
        0.002944,
        0.5,
        -0.022460,
        0.244140,
        0.257812,
        0.730468,
        -0.365234,
        -0.5625,
        0.835937,
        0.382812,
        -0.789062,
        0.149414,
        0.400390,
        -0.605468,
        0.028198,
        -0.204101,
        1.320312,
        -1.296875,
        1.234375,
        -1.203125,
        0.326171,
        0.158203,
        -1.015625,
        0.150390,
        1.125,
        -0.597656,
        -0.259765,
        -0.882812,
        -1.242187,
        -2.234375,
        0.613281,
    ]
)
s4 = wide[0].new_tensor(
    [
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        0.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        1.0,
        0.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        0.0,
        0.0,
        0.0,
    ]
)
expected = reference(*wide, s1, s4)
torch.testing.assert_close(
    gradients(outputs, args), gradients(expected, wide), rtol=0.03, atol=0.03, check_dtype=False
)
