"""Which findings pinning mends."""

from rngparity.backends.executor import Executor
from rngparity.reporting.findings import Finding

_STREAM_FAULTS = (
    "dropped",
    "reordered",
    "merged",
    "redrawn",
    "frozen",
    "layout",
    "algorithm",
    "range",
    "resolution",
)
_ABOUT_STREAMS_ALONE = ("replay", "requires_grad", "outputs", "segmentation", "eager", "independence")


def mend_for(finding: Finding, executor: Executor) -> str | None:
    """The call that mends the finding, if pinning does."""
    family = executor.traits.family
    if executor.traits.pinned or family == "eager" or finding.property == "values":
        return None
    if not all(draw.is_torchs and draw.op != "unknown" for draw in finding.draws):
        return None
    # Without a cause, streams are only the likeliest fault. That is enough where an executor has its own.
    likely = finding.cause == "unknown" and finding.property in _ABOUT_STREAMS_ALONE and family is not None
    if not finding.draws or not (finding.cause in _STREAM_FAULTS or likely):
        return None
    if executor.traits.lowers_programs:
        return (
            'rngparity.executor("nvfuser_direct", offsets="explicit")'
            if finding.property != "eager"
            else None
        )
    named = f'"{family}"' if family == executor.name else f"<the executor {executor.name!r}>"
    return f"rngparity.pin(fn, executor={named})"
