"""The backends that Dynamo finds by name, through the entry points in pyproject.toml."""

from rngparity.pinning.dynamo.backend import bare_backend

rngparity_eager = bare_backend("inductor", "eager")
rngparity_philox = bare_backend("inductor", "philox")
