"""Find, explain and mend a real fault of torch.compile."""

import argparse
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rngparity.cli.common import CLEAN, FINDINGS

if TYPE_CHECKING:
    from torch import Tensor

EXECUTOR = "aot_eager"  # it shares the fault with Inductor, and needs no C++ compiler


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    import torch

    import rngparity

    def two_views(x: "Tensor") -> tuple["Tensor", "Tensor"]:
        weak = x + 0.1 * torch.randn_like(x)
        strong = x * torch.rand_like(x)
        return weak, strong

    def strong_only(x: "Tensor") -> "Tensor":
        return two_views(x)[1]

    x = torch.ones(8, 12)

    def compare(both: Callable[..., Any], one: Callable[..., Any]) -> bool:
        with rngparity.guard(seed=0) as guard:
            first = both(x)[1]
            guard.rewind()
            second = one(x)
        print(f"    strong, with weak returned too: {first[0, :4]}")
        print(f"    strong alone:                   {second[0, :4]}\n")
        return torch.equal(first, second)

    print(f"1. FIND. Compile this with torch.compile(backend={EXECUTOR!r}), and call it with one seed:\n")
    print(inspect.getsource(two_views).replace('"', ""))
    compare(*(torch.compile(fn, backend=EXECUTOR) for fn in (two_views, strong_only)))

    print(f"2. EXPLAIN. rngparity.check(two_views, x, executors=[{EXECUTOR!r}])\n")
    report = rngparity.check(two_views, x, executors=[EXECUTOR], properties=["outputs"])
    print("\n\n".join(map(str, report.findings)) or f"torch {torch.__version__} does not have this fault.")

    print(f"\n3. MEND. rngparity.pin(two_views, executor={EXECUTOR!r})\n")
    agree = compare(*(rngparity.pin(fn, EXECUTOR) for fn in (two_views, strong_only)))
    mended = rngparity.check(two_views, x, executors=[EXECUTOR], properties=["outputs", "eager"], pin="eager")
    print(mended)
    return CLEAN if agree and mended.ok else FINDINGS
