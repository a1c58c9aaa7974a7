"""The promises that are checked, one file for each. They know no particular executor, nor one another."""

from collections import ChainMap

from rngparity.properties import (
    backward,
    distribution,
    eager,
    fresh,
    independence,
    outputs,
    ranks,
    replay,
    requires_grad,
    segmentation,
    values,
)

_IN_REPORT_ORDER = (
    replay.PROPERTY,
    fresh.PROPERTY,
    requires_grad.PROPERTY,
    outputs.PROPERTY,
    segmentation.PROPERTY,
    eager.PROPERTY,
    independence.PROPERTY,
    backward.PROPERTY,
    distribution.PROPERTY,
    values.PROPERTY,
)
PROPERTIES = {each.name: each for each in _IN_REPORT_ORDER}
"""Those of one process."""
ACROSS_RANKS = {ranks.PROPERTY.name: ranks.PROPERTY}
"""Naming one makes a check collective, and a collective check has them by default."""
ALL_PROPERTIES = ChainMap(ACROSS_RANKS, PROPERTIES)
