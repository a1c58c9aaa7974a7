"""The installed versions of the packages that known faults belong to. Nothing is imported to find them."""

from functools import cache
from importlib import metadata

from packaging.version import Version

# nvFuser's distributions are named after their CUDA and torch, as in nvfuser-cu128-torch210.
_DISTRIBUTIONS = {"torch": "torch", "thunder": "lightning-thunder", "nvfuser": "nvfuser"}
PACKAGES = tuple(_DISTRIBUTIONS)


@cache
def installed_versions() -> dict[str, Version]:
    found: dict[str, Version] = {}
    for distribution in metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-").partition("-cu")[0]
        for package in (package for package, wanted in _DISTRIBUTIONS.items() if name == wanted):
            found.setdefault(package, Version(distribution.version))
    return {package: found[package] for package in PACKAGES if package in found}
