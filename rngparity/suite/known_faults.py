"""Reading known_faults.toml, and telling whether a problem is one of those in it."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rngparity.backends.registry import BUILT_IN
from rngparity.errors import UsageError
from rngparity.properties import PROPERTIES
from rngparity.reporting.findings import CAUSES
from rngparity.suite.fixed import FIXED
from rngparity.suite.generated import GENERATED
from rngparity.suite.reported import REPORTED
from rngparity.suite.versions import PACKAGES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE = Path(__file__).with_suffix(".toml")

CRASHED, UNDECIDED = "crashed", "undecided"
"""The causes of an `error` and of an `inconclusive`. They have no evidence but their message."""


@dataclass(frozen=True)
class Problem:
    """Something that keeps a property from passing. `ops` are those of the draws involved."""

    property: str
    cause: str
    message: str
    ops: frozenset[str] = frozenset()


@dataclass(frozen=True)
class KnownFault:
    """One entry of the file, whose head describes the fields."""

    name: str
    summary: str
    executors: Sequence[str]
    versions: Mapping[str, str]
    properties: Sequence[str]
    cause: str
    programs: Sequence[str]
    op: str | None = None
    needs: Sequence[str] = ()
    message: str | None = None
    report: str | None = None

    def __post_init__(self) -> None:
        allowed = {
            "executors": BUILT_IN,
            "versions": PACKAGES,
            "properties": [*PROPERTIES, *["any"] * (self.cause in (CRASHED, UNDECIDED))],
            "programs": [*FIXED, *REPORTED, GENERATED],
        }
        for key, names in allowed.items():
            if not getattr(self, key) or not set(getattr(self, key)) <= set(names):
                raise ValueError(f"{key} must hold one or more of {', '.join(names)}")
        if self.cause == "unknown":
            raise ValueError("a fault whose cause is unknown is never a known fault")
        if self.cause not in (*CAUSES, UNDECIDED):
            raise ValueError(f"there is no cause {self.cause!r}")
        if self.cause in (CRASHED, UNDECIDED) and not self.message:
            raise ValueError(f"the cause {self.cause!r} needs a message to match")
        re.compile(self.message or "")
        for specifier in self.versions.values():
            SpecifierSet(specifier)

    def explains(self, problem: Problem) -> bool:
        return (
            problem.cause == self.cause
            and not {problem.property, "any"}.isdisjoint(self.properties)
            and (self.op is None or self.op in problem.ops)
            and re.search(self.message or "", problem.message) is not None
        )


@dataclass(frozen=True)
class KnownFaults:
    """Attributes:
    newest_tested: By package. Nothing is known of later versions, so they are taken to be like this one.
    """

    faults: Sequence[KnownFault]
    newest_tested: Mapping[str, Version]

    def present_in(self, installed: Mapping[str, Version]) -> list[KnownFault]:
        return [
            fault
            for fault in self.faults
            if all(
                any(release in SpecifierSet(span) for release in self._releases_like(package, installed))
                for package, span in fault.versions.items()
            )
        ]

    def untested(self, installed: Mapping[str, Version]) -> list[str]:
        """The packages that are newer than any tested."""
        return [p for p, version in installed.items() if _release(version) > self.newest_tested[p]]

    def _releases_like(self, package: str, installed: Mapping[str, Version]) -> list[Version]:
        """A nightly lies between two releases, and may have the faults of either."""
        newest = self.newest_tested[package]
        version = installed.get(package, newest)  # a build from source may have no metadata
        releases = [_release(version)]
        if version.is_prerelease and version.minor and not version.micro:
            releases.append(Version(f"{version.major}.{version.minor - 1}"))
        return [min(release, newest) for release in releases]


def _release(version: Version) -> Version:
    return Version(version.base_version)


def parse(text: str) -> KnownFaults:
    document = tomllib.loads(text)
    newest = {package: Version(document["newest_tested"][package]) for package in PACKAGES}
    return KnownFaults([_fault(*entry) for entry in document.get("faults", {}).items()], newest)


def _fault(name: str, fields: Mapping[str, Any]) -> KnownFault:
    try:
        return KnownFault(name, **fields)
    except (TypeError, ValueError, re.error) as error:
        raise UsageError(f"known fault {name!r}: {error}") from error


@cache
def known_faults() -> KnownFaults:
    return parse(FILE.read_text(encoding="utf-8"))
