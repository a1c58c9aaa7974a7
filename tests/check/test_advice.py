"""What a report says around its findings: mends that were tried, one entry for a line, whose numbers."""

import json

import broken_executors as broken
import pytest
import torch

import rngparity

X = torch.linspace(1, 2, 96).reshape(8, 12)


def noisy(x):
    return x * torch.rand_like(x)


def skipping(x):
    torch.rand_like(x)
    return x * torch.rand_like(x)


def behind_dynamo(name, backend):
    return rngparity.Executor(name, lambda fn: torch.compile(fn, backend=backend), matches_eager=True)


def test_a_mend_that_does_not_work_is_not_advised():
    def compile(fn):
        compiled = torch.compile(fn, backend="eager")
        return lambda x: broken.rewinding.compile(compiled)(x)

    report = rngparity.check(noisy, X, executors=[rngparity.Executor("stuck", compile)], properties=["fresh"])
    # Eager's streams are drawn inside the block that is rewound, and Philox's key before it.
    assert [finding.mend.endswith('streams="philox")') for finding in report.findings] == [True]


def test_no_mend_is_advised_untried():
    options = {"executors": ["aot_eager"], "properties": ["eager"]}
    assert rngparity.check(skipping, X, **options).findings[0].mend
    assert "To mend" not in str(rngparity.check(skipping, X, **options, try_mends=False))


@pytest.mark.parametrize(("refused", "is_mended"), [("rand_like", True), ("mul", False)])
def test_a_crash_gets_the_mend_that_ends_it(refused, is_mended):
    def backend(module, _):
        if any(getattr(node.target, "__name__", "") == refused for node in module.graph.nodes):
            raise NotImplementedError(refused)
        return module

    report = rngparity.check(noisy, X, executors=[behind_dynamo("picky", backend)], properties=["replay"])
    assert report.status("picky", "replay") == "error"
    assert ("To mend the crash: rngparity.pin(" in str(report)) is is_mended
    assert bool(json.loads(report.to_json())["executors"]["picky"]["crash_mend"]) is is_mended


def test_one_faulty_line_is_one_entry():
    report = rngparity.check(skipping, X, executors=["aot_eager"], properties=["outputs", "eager"])
    first, second = report.findings
    text = str(report)
    assert first.message in text and second.message not in text
    assert f"also `eager`: {second.headline}" in text
    assert text.count("To mend") == 1


def test_each_executor_has_its_own_entry():
    executors = [broken.rewinding, broken.around("too", broken._rewinding)]
    report = rngparity.check(noisy, X, executors=executors, properties=["fresh"], try_mends=False)
    assert len(report.findings) == 2 and all(each.message in str(report) for each in report.findings)


def test_numbers_that_are_not_eagers_are_named_under_the_verdict():
    report = rngparity.check(noisy, X, executors=[broken.own_numbers, broken.honest], properties=["replay"])
    assert report.ok
    assert (
        str(report).splitlines()[1] == "For one seed, the random numbers under own_numbers are not eager's."
    )
    assert "under own_numbers are not" in report.to_html()


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.masked_fill(torch.rand_like(x) < 0.5, -torch.inf), lambda x: x[torch.rand_like(x) > 0.5]],
    ids=["infinities", "shape"],
)
def test_outputs_that_show_a_draw_in_no_finite_value_are_evidence(fn):
    options = {"properties": ["replay", "requires_grad"], "try_mends": False}
    assert rngparity.check(fn, X, executors=[broken.honest], **options).ok
    report = rngparity.check(fn, X, executors=[broken.grad_dependent], **options)
    assert [finding.property for finding in report.findings] == ["requires_grad"]
