"""Under "philox", long attention goes block by block, with the numbers of the whole matrix of weights."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pinning_tools import SEED, assert_alike, needing, outcome, seeded, uniforms
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import rngparity
from rngparity.tracing.decompositions import attention

QUERIES, KEYS, P = 1031, 1027, 0.25


def operands(heads=2, key_heads=None, dtype=torch.float32, batch=1):
    generator = torch.Generator().manual_seed(0)
    shapes = (heads, QUERIES, 4), (key_heads or heads, KEYS, 4), (key_heads or heads, KEYS, 3)
    return [torch.randn(batch, *shape, generator=generator).to(dtype) for shape in shapes]


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=P, **options), torch.rand(3)


def by_definition(q, k, v, **options):
    """With the NumPy model of the stream, on the whole matrix."""

    def dropout(weights, p):
        return weights * (uniforms(0, *weights.shape) < 1 - p) / (1 - p)

    torch.randint(2**62, ())  # a call takes one key
    return attention(q, k, v, dropout_p=P, dropout=dropout, **options), uniforms(1, 3)


class Largest(TorchDispatchMode):
    """The most elements in the memory of any op's result."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [
            t.untyped_storage().nbytes() // t.itemsize for t in tree_leaves(result) if torch.is_tensor(t)
        ]
        self.elements = max([self.elements, *sizes])
        return result


def saved_elements(fn, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        fn(*args)
    assert sizes
    return sum(sizes)


def blind_row():
    mask = torch.rand(QUERIES, KEYS, generator=torch.Generator().manual_seed(1)) < 0.7
    mask[700] = False
    return mask


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({}, dict),
        ({}, lambda: {"is_causal": True, "scale": 0.3}),
        ({}, lambda: {"attn_mask": blind_row()}),
        ({}, lambda: {"attn_mask": torch.linspace(-2, 0, KEYS).view(1, 1, 1, -1)}),
        ({"heads": 4, "key_heads": 2}, lambda: {"enable_gqa": True}),
        ({"key_heads": 1}, dict),
        ({"dtype": torch.float64}, dict),
    ],
    ids=["plain", "causal", "blind row", "padding", "grouped", "one key head", "float64"],
)
def test_it_has_the_numbers_of_the_whole_matrix(shapes, options):
    options = options()
    pinned = rngparity.pin(lambda *qkv: attend(*qkv, **options), "eager", "philox")
    with Largest() as largest:
        actual = outcome(pinned, operands(**shapes), grad=True)
    assert largest.elements < 100 * KEYS or "attn_mask" in options
    assert_alike(
        actual, outcome(lambda *qkv: by_definition(*qkv, **options), operands(**shapes), grad=True), 1e-4
    )


@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", slow=("inductor", "thunderfx")))
def test_compilers_give_them_too_and_keep_no_weights(executor):
    pinned = rngparity.pin(lambda q, k, v: attend(q, k, v, is_causal=True), executor, "philox")
    expected = outcome(lambda *qkv: by_definition(*qkv, is_causal=True), operands(), grad=True)
    assert_alike(outcome(pinned, operands(), grad=True), expected, 1e-4)
    assert saved_elements(pinned, *(each.requires_grad_() for each in operands())) < 100 * KEYS


def test_one_graph_of_dynamic_size_serves_short_and_long():
    pinned = rngparity.pin(attend, rngparity.executor("aot_eager", dynamic=True), "philox")
    for length in 9, None:
        args = [each[:, :, : length or KEYS].contiguous() for each in operands()]
        assert_alike(outcome(pinned, args, grad=True), outcome(by_definition, args, grad=True), 1e-4)
    assert len(rngparity.pin_info(pinned).graphs) == 1


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_torchs_own_layer_goes_block_by_block(executor, monkeypatch):
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, P, batch_first=True), torch.randn(1, KEYS, 8)
    pinned = rngparity.pin(layer, executor, "philox")
    actual = outcome(pinned, [x], grad=True)
    assert saved_elements(pinned, x) < 200 * KEYS
    monkeypatch.setattr("rngparity.pinning.common.long_attention.LONGEST_WHOLE", 2 * KEYS)
    whole = rngparity.pin(layer, "eager", "philox")
    assert saved_elements(whole, x) > KEYS**2
    assert_alike(actual, outcome(whole, [x], grad=True), 1e-4)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
@pytest.mark.parametrize("breaks", [False, True], ids=["one graph", "graph break"])
def test_a_recomputation_gets_the_same_mask(executor, breaks):
    def inner(q, k, v):
        if breaks:
            torch._dynamo.graph_break()
        return attend(q, k, v)

    pinned = rngparity.pin(lambda *qkv: checkpoint(inner, *qkv, use_reentrant=False), executor, "philox")
    assert_alike(outcome(pinned, operands(), grad=True), outcome(by_definition, operands(), grad=True), 1e-4)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_part_of_a_batch_gets_its_rows(executor):
    pinned = rngparity.pin(lambda *qkv: attend(*qkv)[0], executor, "philox")
    batch = operands(heads=1, batch=3)
    with rngparity.keyed(SEED):
        whole = pinned(*batch)
    with rngparity.keyed(SEED, rows=(1, 3, 3)):
        torch.testing.assert_close(pinned(*(each[1:] for each in batch)), whole[1:])


def test_autocast_gives_its_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        actual = seeded(rngparity.pin(attend, "eager", "philox"), *operands())[0]
    torch.testing.assert_close(actual, seeded(by_definition, *operands(dtype=torch.bfloat16))[0])


def test_second_derivatives_and_transforms():
    def second(fn):
        q, k, v = operands(heads=1, dtype=torch.float64)
        (first,) = torch.autograd.grad(
            seeded(fn, q.requires_grad_(), k, v)[0].square().sum(), q, create_graph=True
        )
        return first, torch.autograd.grad(first.square().sum(), q)[0]

    first, _ = expected = second(by_definition)
    torch.testing.assert_close(second(rngparity.pin(attend, "eager", "philox")), expected)
    transformed = rngparity.pin(
        torch.func.grad(lambda *qkv: attend(*qkv)[0].square().sum()), "eager", "philox"
    )
    torch.testing.assert_close(seeded(transformed, *operands(heads=1, dtype=torch.float64)), first)


@pytest.mark.slow
def test_a_check_knows_its_mask():
    properties = ["eager", "backward", "fresh"]
    report = rngparity.check(
        attend, tuple(operands(heads=1)), executors=["aot_eager"], pin="philox", properties=properties
    )
    assert [report.status("aot_eager", name) for name in properties] == ["pass"] * 3


@pytest.mark.parametrize("is_causal", [False, True])
def test_values_of_another_length_than_the_keys_are_refused(is_causal):
    q, k, v = operands()
    with pytest.raises(RuntimeError):
        rngparity.pin(attend, "eager", "philox")(q, k, torch.cat([v, v], -2), is_causal=is_causal)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_the_query_may_be_overwritten_before_backward(executor):
    def residual(x, in_place):
        h = x * 2
        attended = F.scaled_dot_product_attention(h, x, x, dropout_p=P)
        return h.add_(attended) if in_place else h + attended

    pinned, x = rngparity.pin(residual, executor, "philox"), operands()[0]
    assert_alike(outcome(pinned, (x, True), grad=True), outcome(pinned, (x, False), grad=True))


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (1, KEYS)])
def test_a_boolean_mask_may_be_overwritten_before_backward(shape):
    def masked(q, k, v, is_overwritten):
        mask = (torch.arange(KEYS) % 3 > 0).expand(shape).clone()
        result = attend(q, k, v, attn_mask=mask.expand(1, 2, QUERIES, KEYS))
        if is_overwritten:
            mask.fill_(True)
        return result

    pinned = rngparity.pin(masked, "eager", "philox")
    with Largest() as largest:
        actual = outcome(pinned, (*operands(), True), grad=True)
    assert_alike(actual, outcome(pinned, (*operands(), False), grad=True))
    assert largest.elements <= max(2**19, shape[0] * KEYS)


def test_a_batch_of_gradients():
    def batched(fn):
        q, k, v = (each.requires_grad_() for each in operands(heads=1))
        result = seeded(fn, q, k, v)[0]
        return torch.autograd.grad(
            result, (q, k, v), torch.stack([result, result.cos()]), is_grads_batched=True
        )

    torch.testing.assert_close(batched(rngparity.pin(attend, "eager", "philox")), batched(by_definition))


def test_a_checkpoint_that_turns_grad_on_inside_a_call_without():
    def gradient(q, k, v, run):
        with torch.enable_grad():
            q = q.detach().requires_grad_()
            return torch.autograd.grad(run(q, k, v)[0].sum(), q)

    pinned, checkpointed = (
        rngparity.pin(gradient, "eager", "philox"),
        partial(checkpoint, attend, use_reentrant=False),
    )
    with torch.no_grad():
        torch.testing.assert_close(*(seeded(pinned, *operands(), run) for run in (checkpointed, attend)))


def test_a_mask_made_in_inference_mode_can_be_trained_with():
    def masked(q, k, v, mask):
        return attend(q, k, v, attn_mask=mask)

    with torch.inference_mode():
        mask = blind_row()
    pinned = rngparity.pin(masked, "eager", "philox")
    actual, expected = (outcome(pinned, (*operands(), each), grad=True) for each in (mask, mask.clone()))
    assert_alike(actual, expected)


def test_under_selective_checkpointing():
    def selective(q, k, v):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])

        return checkpoint(attend, q, k, v, use_reentrant=False, context_fn=contexts)

    actual, expected = (
        outcome(rngparity.pin(fn, "eager", "philox"), operands(), grad=True) for fn in (selective, attend)
    )
    assert_alike(actual, expected)
