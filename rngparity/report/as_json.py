"""A report as JSON (docs/reference/reports.md). A change that breaks readers raises the schema's version."""

import json
import math
from dataclasses import asdict
from typing import Any

from rngparity.core.draws import Draw
from rngparity.report.accuracy import Accuracy
from rngparity.report.findings import Finding, ReceivedStream
from rngparity.report.results import CheckResults, ExecutorReport, Outcome
from rngparity.report.unmatched import unmatched_entries

SCHEMA_VERSION = 1


def _draw(draw: Draw) -> dict[str, Any]:
    return asdict(draw) | {"dtype": draw.dtype and str(draw.dtype).removeprefix("torch.")}


def _finding(report: CheckResults, finding: Finding) -> dict[str, Any]:
    return {
        "executor": finding.executor,
        "property": finding.property,
        "cause": finding.cause,
        "seed": finding.seed,
        "draws": [_draw(draw) for draw in finding.draws],
        "segments": {
            variant: [[asdict(segment) for segment in fusion] for fusion in fusions]
            for variant, fusions in finding.segments.items()
        },
        "streams": [
            {"draw": draw.index, "side": fate.side, "stream": fate.stream}
            for draw, fates in zip(finding.draws, finding.fates, strict=False)
            for fate in fates
            if isinstance(fate, ReceivedStream)
        ],
        "accepted": report.acceptance_of(finding) is not None,
        "mend": finding.mend,
        "message": finding.message,
    }


def _accuracy(row: Accuracy) -> dict[str, Any]:
    fields = asdict(row) | {"ratio": row.ratio}
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields.items()}


def _outcome(outcome: Outcome) -> dict[str, Any]:
    return {key: getattr(outcome, key) for key in ("status", "reasons", "crashes", "harness_bugs")}


def _executor(executor: ExecutorReport) -> dict[str, Any]:
    return {
        "device": executor.device or "cpu",
        "coverage": executor.coverage,
        "left": [{"draw": draw.index, "to": whom} for draw, whom in executor.left],
        "compiles": executor.compiles,
        "segments": executor.segments,
        "notes": executor.notes,
        "accuracy": [_accuracy(row) for row in executor.accuracies],
        "has_own_numbers": executor.has_own_numbers,
        "crash_mend": executor.crash_mend,
        "limits": [asdict(each) for each in executor.limits],
        "properties": {name: _outcome(outcome) for name, outcome in executor.outcomes.items()},
    }


def as_json(report: CheckResults) -> str:
    document = {
        "schema_version": SCHEMA_VERSION,
        "program": report.program,
        "seed": report.seed,
        "ok": report.ok,
        "notes": report.notes,
        "draws": [_draw(draw) for draw in report.draws],
        "executors": {name: _executor(executor) for name, executor in report.executors.items()},
        "unmatched": list(unmatched_entries(report)),
        "unavailable": report.unavailable,
        "findings": [_finding(report, finding) for finding in report.findings],
    }
    return json.dumps(document, indent=2)
