"""Where a value first goes wrong, and the table of errors."""

import json

import pytest
import torch
from torch import nn
from value_faults import aten, editing, honest, noise, replacing, said, values

import rngparity

X = noise(8, 6)


def chain(x):
    y = (1 - x).exp() / 2
    y[0] = 2.5
    y = y.T.sigmoid()
    return y.sum(0)[1:] * 2


def test_the_op_and_its_line_are_named():
    outcome = values(chain, X, replacing({aten.sigmoid.default: lambda x: x.sigmoid() * 1.01}))
    line = chain.__code__.co_firstlineno + 3
    assert f"it first goes wrong at sigmoid  test_locating_and_table.py:{line}" in said(outcome)


def test_an_op_in_a_module_is_named_with_its_path():
    model = nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Dropout(0.2), nn.Tanh()), nn.Linear(6, 2))
    outcome = values(model, X, replacing({aten.tanh.default: torch.sin}))
    assert "at tanh" in said(outcome) and "(1.1)" in said(outcome)


def test_a_wrong_derivative_is_named():
    def backend(graph, _):
        for node in graph.graph.find_nodes(op="call_method", target="sigmoid"):
            node.op, node.target = "call_function", steep_sigmoid
        graph.recompile()
        return graph

    def steep_sigmoid(x):
        return (x + (x - x.detach()) / 100).sigmoid()

    outcome = values(chain, X, rngparity.Executor("steep", lambda fn: torch.compile(fn, backend=backend)))
    assert "in backward, it first goes wrong at sigmoid" in said(outcome)


class OffWhenCompiled(nn.Module):
    def __init__(self, in_backward):
        super().__init__()
        self.in_backward = in_backward

    def forward(self, x):
        error = x - x.detach() if self.in_backward else x
        return x + error / 100 if torch.compiler.is_compiling() else x * 1


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_fault_that_needs_the_programs_python_is_traced_to_its_module(in_backward):
    model = nn.Sequential(nn.Linear(6, 6), nn.Sequential(OffWhenCompiled(in_backward)), nn.Linear(6, 2))
    outcome = values(model, X, rngparity.executor("dynamo"))
    assert "it first goes wrong at the module 1.0 (OffWhenCompiled)" in said(outcome)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_place_is_not_guessed():
    outcome = values(torch.sin, X, editing(lambda y, _: y if isinstance(y, tuple) else y * 2))
    assert "where it goes wrong is unknown" in said(outcome)


@pytest.fixture(scope="module")
def report():
    def fn(x):
        return {"<b>": (x @ x.T).tanh()}

    scaled = editing(lambda y, _: {"<b>": y["<b>"] * 1.01}, "scaled")
    return rngparity.check(fn, X, executors=[honest, scaled, "eager"])


def test_without_draws_only_values_is_checked(report):
    statuses = {name: report.status(honest, name) for name in report.properties}
    assert statuses.pop("values") == "pass" and set(statuses.values()) == {"skipped"}
    assert "the function makes no random draws" in str(report)


def test_the_figures_are_those_of_plain_torch(report):
    exact = (X.double() @ X.double().T).tanh()
    eager = (X @ X.T).tanh().double()
    document = json.loads(report.to_json())
    row = document["executors"]["scaled"]["accuracy"][0]
    assert (row["name"], row["grade"]) == ("output['<b>']", "wrong")
    assert row["error"] / row["size"] == pytest.approx(0.01, rel=1e-3)
    assert row["eager_error"] == pytest.approx((eager - exact).square().mean().sqrt().item())
    assert row["ratio"] == pytest.approx(row["error"] / row["eager_error"])
    assert row["cosine"] == pytest.approx(1)  # which is why the cosine decides nothing


def test_the_executors_stand_side_by_side(report):
    lines = str(report).splitlines()
    heading = lines[1 + next(n for n, line in enumerate(lines) if line.startswith("Error against float64"))]
    row = next(line for line in lines if line.startswith("output['<b>'] "))
    assert [cell.strip() for cell in heading.split("|")] == ["eager", "honest", "scaled"]
    assert [cell.split()[0] for cell in row.split("|")[1:]] == ["rounding", "wrong"]
    assert '<td class="wrong">1.0e-02</td>' in report.to_html() and "<b>&#39;" not in report.to_html()
