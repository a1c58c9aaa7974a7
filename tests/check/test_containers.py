"""One walker names the tensors in arguments and results, and copies them."""

import collections
import types
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import broken_executors as broken
import pytest
import torch
from torch import nn
from torch.utils._pytree import register_pytree_node

import rngparity
from rngparity.core.trees import map_tensors, tensors_of

pytestmark = pytest.mark.sampled

X = torch.linspace(1, 2, 96).reshape(8, 12)


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Registered(Slotted):
    __slots__ = ()


register_pytree_node(Registered, lambda node: ([node.x], None), lambda leaves, _: Registered(*leaves))
Pair = namedtuple("Pair", "x other")


def cyclic(x):
    node = SimpleNamespace(x=x)
    node.others = [node]
    return node


HOLDERS = [
    Frozen,
    Slotted,
    Registered,
    cyclic,
    lambda x: Pair(x, torch.Size([2])),
    lambda x: UserDict(x=x),
    lambda x: [OrderedDict(x=SimpleNamespace(x=(x,)))],
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_what_is_named_is_copied_and_the_original_is_left(hold):
    original = hold(X)
    copy = map_tensors(torch.neg, original)
    assert type(copy) is type(original)
    assert [tensor is X for tensor in tensors_of(original)] == [True]
    assert [torch.equal(tensor, -X) for tensor in tensors_of(copy)] == [True]


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_fault_is_found_through_any_container(hold):
    def fn(held):
        (x,) = tensors_of(held)
        return x * 2, hold(x * torch.rand_like(x))

    def grad_dependent(fn, held):
        torch.rand(int(tensors_of(held)[0].requires_grad))
        return fn(held)

    executors = [broken.honest, broken.rewinding, broken.around("grad_dependent", grad_dependent)]
    report = rngparity.check(
        fn, (hold(X),), executors=executors, properties=["fresh", "requires_grad"], try_mends=False
    )
    found = [(finding.executor, finding.property) for finding in report.findings]
    assert found == [("rewinding", "fresh"), ("grad_dependent", "requires_grad")], report


def test_an_object_that_the_program_edits_is_left_as_it_was():
    def fn(batch):
        batch.x, batch.calls = torch.dropout(batch.x, 0.5, True), batch.calls + 1
        return batch.x

    batch = SimpleNamespace(x=X, calls=0)
    rngparity.assert_parity(fn, (batch,), executors=["aot_eager"], properties=["replay"])
    assert batch.x is X and batch.calls == 0


def test_state_and_settings_are_passed_as_they_are():
    model, settings = nn.Linear(2, 2), SimpleNamespace(rate=0.5)
    shared = [model, torch.optim.SGD(model.parameters()), settings]
    assert all(a is b for a, b in zip(map_tensors(torch.neg, shared), shared, strict=True))


def test_a_container_that_cannot_be_copied_is_refused():
    class Pair(tuple):
        pass

    with pytest.raises(rngparity.UsageError, match="Pair among the arguments holds tensors"):
        rngparity.check(lambda held: held[0] * 2, (Pair([X, X]),), executors=["dynamo"])


class Stored(collections.abc.MutableMapping):
    """Its shallow copy shares `held`."""

    def __init__(self, held):
        self.held = held

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


@pytest.mark.parametrize("kind", [Stored, types.MappingProxyType, collections.UserDict])
def test_any_mapping_is_copied_and_left_as_it_was(kind):
    x = torch.ones(8)
    batch = kind({"x": x, "name": collections.UserString("a")})
    options = {"executors": [broken.honest], "properties": ["replay"]}
    assert rngparity.check(lambda b: b["x"].add_(1) * torch.rand(8), (batch,), **options).ok
    assert batch["x"] is x and x.equal(torch.ones(8))


def test_a_tensor_beside_the_items_of_an_output_is_seen():
    class Result(dict):
        pass

    def fn(x):
        result = Result(plain=x + 1)
        result.noise = torch.rand_like(x)
        return result

    options = {"executors": [broken.rewinding], "properties": ["fresh"], "try_mends": False}
    assert rngparity.check(fn, torch.ones(8), **options).status("rewinding", "fresh") == "fail"
