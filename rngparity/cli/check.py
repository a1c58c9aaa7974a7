"""Check a function or a module under each executor."""

import argparse
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rngparity.cli.common import CLEAN, FINDINGS, duration, require_distinct, require_writable, write
from rngparity.core.errors import UsageError
from rngparity.core.wording import comma_separated, describe


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each EXPR is Python, evaluated among the module's names with torch imported. For example: "
        "rngparity check 'model.py:Net().train()' --args 'torch.randn(8, 16)' -e inductor"
    )
    add = parser.add_argument
    add("target", metavar="MODULE:EXPR", help="a module's name or a .py file, and the function or nn.Module")
    forms = "a tensor, a tuple, or a function of the call's number"
    add("-a", "--args", default="()", metavar="EXPR", help=forms)
    add("-k", "--kwargs", default="None", metavar="EXPR", help="a dict")
    for flags in ("-e", "--executors"), ("-p", "--properties"):
        add(*flags, type=comma_separated, nargs="+", action="extend", metavar="NAME", help="(default: all)")
    add("--seed", type=int, default=0, help="of the check, the import and each EXPR (default: 0)")
    add("--pin", choices=["eager", "philox"], help="check the pinned form of each executor")
    add("--require-eager", action="store_true", help="hold every executor to eager's numbers")
    add("--widen", choices=["float32", "float64"], help="check with narrower floats in this dtype")
    add("--timeout", type=duration, metavar="TIME", help="for each executor, as in 90s or 10m")
    add("--accepted", type=Path, metavar="FILE", help="a TOML list of findings that do not fail the check")
    add("--accept-new", action="store_true", help="add this run's new findings to that file")
    add("--no-mends", action="store_true", help="spare the compiles that try a mend, and advise none")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--html", type=Path, metavar="FILE", help="also write the report as one HTML page")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    source, expression = _split(options.target)
    if options.accept_new and options.accepted is None:
        raise UsageError("--accept-new needs --accepted FILE")
    for path in filter(None, (options.json, options.html, options.accept_new and options.accepted)):
        require_writable(path)
    files = {"--accepted": options.accepted, "--json": options.json, "--html": options.html}
    require_distinct(files | {"the target": Path(source) if source.endswith(".py") else None})

    import torch

    from rngparity import check, guard
    from rngparity.report.accepted import add_accepted

    has_list = options.accepted is not None and (options.accepted.exists() or not options.accept_new)
    with guard(options.seed):
        scope = {"torch": torch} | vars(_load(source))
        fn, args, kwargs = (_evaluate(text, scope) for text in (expression, options.args, options.kwargs))
    report = check(
        fn,
        args,
        kwargs,
        executors=options.executors and [name for names in options.executors for name in names],
        properties=options.properties and [name for names in options.properties for name in names],
        seed=options.seed,
        require_eager=options.require_eager,
        pin=options.pin,
        timeout=options.timeout,
        widen=options.widen and getattr(torch, options.widen),
        accepted=options.accepted if has_list else None,
        try_mends=not options.no_mends,
    )
    if options.accept_new:
        add_accepted(options.accepted, report.program, report.new_findings)
        report = replace(report, accepted=()).accepting(options.accepted)
    print(report)
    for path, render in ((options.json, report.to_json), (options.html, report.to_html)):
        if path is not None:
            write(path, render())
    return CLEAN if report.ok else FINDINGS


def _split(target: str) -> tuple[str, str]:
    source, colon, expression = target.partition(".py:" if ".py:" in target else ":")
    if not source or not expression:
        raise UsageError(f"{target!r} must be module:function or file.py:function")
    return source + colon[:-1], expression


def _load(source: str) -> ModuleType:
    path = Path(source)
    if path.suffix == ".py" and not path.is_file():
        raise UsageError(f"there is no file {source}")
    # As `python file.py` and `python -m module` do, so that the user's own imports work.
    sys.path.insert(0, str(Path.cwd()))
    if path.suffix == ".py":
        sys.path.insert(0, str(path.resolve().parent))
    try:
        if path.suffix != ".py":
            return import_module(source)
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "rngparity_target"
        spec = spec_from_file_location(name, path.resolve())
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {source}: {describe(error)}") from error


def _evaluate(expression: str, scope: dict[str, Any]) -> Any:
    try:
        return eval(expression, scope)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot evaluate {expression!r}: {describe(error)}") from error
