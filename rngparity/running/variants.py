"""Ways to run one program that must not change its streams."""

from dataclasses import dataclass
from enum import Enum

from rngparity.core.draws import Exposure
from rngparity.programs import Program


class Grad(Enum):
    OFF = "without grad"
    ON = "with grad"
    NO_GRAD = "under no_grad"


@dataclass(frozen=True)
class Variant:
    """One way to run the program. Each is compiled once.

    Attributes:
        outputs: The outputs to return, in order; None leaves the program's result as it is.
        recompiled: The same program, compiled a second time.
        program: For a generated program, the rewriting of it to compile. It has the same steps, with its own
            forced cuts and inputs that require grad, and `outputs` names what it returns.
    """

    grad: Grad
    outputs: tuple[str, ...] | None = None
    exposure: Exposure | None = None
    recompiled: bool = False
    program: Program | None = None

    def __str__(self) -> str:
        return ", ".join([self.grad.value, *self.changes()])

    def changes(self) -> list[str]:
        """In words, how it differs from the program as written."""
        parts = []
        if self.outputs is not None:
            parts.append(f"returning {', '.join(self.outputs)}")
        if self.exposure is not None:
            draws = {"live": ["the draws"], "all": ["every draw"], "last": ["the last draw"], "none": []}
            extras = draws[self.exposure.draws] + (["intermediates"] if self.exposure.intermediates else [])
            parts.append(f"also returning {' and '.join(extras)}")
        if self.recompiled:
            parts.append("recompiled")
        return parts
