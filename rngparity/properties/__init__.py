"""The promises that are checked, one file for each. They know no particular executor."""

from collections.abc import Callable

from rngparity.properties import (
    backward,
    distribution,
    eager,
    fresh,
    independence,
    outputs,
    replay,
    requires_grad,
    segmentation,
    values,
)
from rngparity.properties.tally import Tally
from rngparity.running.trial import Trial

PROPERTIES: dict[str, Callable[[Trial, Tally], None]] = {
    "replay": replay.check,
    "fresh": fresh.check,
    "requires_grad": requires_grad.check,
    "outputs": outputs.check,
    "segmentation": segmentation.check,
    "eager": eager.check,
    "independence": independence.check,
    "backward": backward.check,
    "distribution": distribution.check,
    "values": values.check,
}
