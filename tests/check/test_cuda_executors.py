"""`check` under the +cuda executors: on a real GPU, or else in a worker on the simulated one."""

import importlib

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import rngparity
from rngparity import simulator

pytestmark = pytest.mark.needs("inductor+cuda")
ONES = torch.ones(2, 256, 16)


def checkpointed(x):
    return checkpoint(lambda x: F.dropout(x.transpose(1, 2), 0.5).contiguous(), x, use_reentrant=False)


def check(fn, args, executor, *properties, try_mends=False, **options):
    return rngparity.check(
        fn, args, executors=[executor], properties=properties or None, try_mends=try_mends, **options
    )


def assert_ok(report):
    assert report.ok, report


def on_the_newest(*values):
    return pytest.param(
        *values, marks=pytest.mark.skipif(torch.__version__ < "2.16", reason="a fault of 2.16")
    )


@pytest.mark.parametrize("executor", ["aot_eager+cuda", on_the_newest("inductor+cuda")])
def test_a_checkpointed_dropout_ignores_the_seed(executor):
    report = check(checkpointed, ONES, executor, "replay")
    (finding,) = report.findings
    assert (finding.executor, finding.property, finding.cause) == (executor, "replay", "unseeded")
    assert f"test_cuda_executors.py:{checkpointed.__code__.co_firstlineno + 1}" in str(finding)
    assert (simulator.DEVICE_NAME in str(finding)) != torch.cuda.is_available()
    for streams in "eager", "philox":
        assert_ok(check(checkpointed, ONES, executor, "replay", "backward", pin=streams))


@pytest.mark.skipif(not hasattr(config, "use_rand4x"), reason="a fault of 2.13 and later")
def test_backward_gets_another_mask_with_four_numbers_a_block():
    """pytorch#198333."""
    with config.patch(use_rand4x=True):
        (finding,) = check(checkpointed, ONES, "inductor+cuda", "backward").findings
        assert (finding.property, finding.cause) == ("backward", "redrawn")
        for streams in "eager", "philox":
            assert_ok(check(checkpointed, ONES, "inductor+cuda", "backward", pin=streams))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tritons_streams_give_a_cause(dtype):
    def two(x):
        return (x * torch.rand_like(x)).add_(x), torch.randn_like(x)

    (finding,) = check(two, torch.ones(8, 12, dtype=dtype), "inductor+cuda", "outputs").findings
    assert finding.cause == "dropped"


@pytest.mark.parametrize(
    "executor",
    [
        "inductor+cuda",
        *(pytest.param(f"inductor+cuda+pin_{kind}", marks=pytest.mark.slow) for kind in ("eager", "philox")),
    ],
)
@pytest.mark.rest
def test_a_transformer_with_fused_attention_gets_verdicts(executor):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.25, batch_first=True)
    report = check(layer, torch.randn(2, 8, 16), executor)
    assert report.ok, report
    assert {
        report.status(executor, name) for name in ("replay", "fresh", "independence", "backward", "values")
    } == {"pass"}
    assert next(layer.parameters()).is_cpu


def tf32(fn):
    def rounded(x):
        return x + ((x.detach().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) - x.detach())

    return lambda a, b: fn(rounded(a), rounded(b))


@pytest.mark.parametrize(("precision", "status"), [("highest", "fail"), ("high", "pass")])
def test_tf32_is_rounding_only_where_it_is_allowed(precision, status):
    executor = rngparity.Executor("tf32", tf32, matches_eager=True, device="cuda")
    args = tuple(torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)))
    torch.set_float32_matmul_precision(precision)
    try:
        report = check(lambda a, b: F.dropout(a @ b), args, executor, "values")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert report.status("tf32", "values") == status, report


BLOCKS = """
import torch
from torch.utils.checkpoint import checkpoint

USES_CHECKPOINT, SCALE = False, torch.tensor([2.0])


class Block(torch.nn.Module):
    def forward(self, x):
        drop = lambda x: torch.nn.functional.dropout(x * SCALE).sin()
        return checkpoint(drop, x, use_reentrant=False) if USES_CHECKPOINT else drop(x)
"""


def test_the_copy_has_the_present_globals_and_code_of_other_modules(tmp_path, monkeypatch):
    def causes():
        report = check(nn.Sequential(blocks.Block()), torch.ones(8, 12), "aot_eager+cuda", "replay")
        assert report.ok or report.findings, report
        return [finding.cause for finding in report.findings]

    (tmp_path / "users_blocks.py").write_text(BLOCKS)
    monkeypatch.syspath_prepend(tmp_path)
    blocks = importlib.import_module("users_blocks")
    assert causes() == []
    blocks.USES_CHECKPOINT = True
    assert causes() == ["unseeded"]
    (tmp_path / "users_blocks.py").write_text(BLOCKS.replace("if USES", "if not USES"))
    importlib.reload(blocks)
    assert causes() == ["unseeded"]


def test_a_program_that_goes_back_to_the_cpu_is_not_ok():
    report = check(lambda x: F.dropout(x.to("cpu")), ONES, "aot_eager+cuda", "replay")
    assert report.status("aot_eager+cuda", "replay") == "inconclusive"
    assert "was made on the CPU, not on CUDA" in str(report)


def test_a_recomputation_makes_its_tensors_on_cuda_too():
    def fn(x):
        return checkpoint(lambda x: x.sin() * torch.rand(()), x, use_reentrant=True)

    assert check(fn, torch.ones(8), "eager+cuda", "backward").status("eager+cuda", "backward") == "pass"
