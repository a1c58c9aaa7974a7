"""Reading known_faults.toml: the faults that the suite and the fuzzer expect of today's executors."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rngparity.backends.registry import BUILT_IN
from rngparity.compat.versions import PACKAGES, installed_versions
from rngparity.core.errors import UsageError
from rngparity.core.verdicts import Cause
from rngparity.properties import PROPERTIES
from rngparity.report.matching import ANY_PROPERTY, Pattern

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE = Path(__file__).with_suffix(".toml")

GENERATED = "generated"
"""What an entry calls all the generated programs."""


@dataclass(frozen=True, kw_only=True)
class KnownFault(Pattern):
    """One entry of the file, whose head describes the fields."""

    name: str
    summary: str
    versions: Mapping[str, str]
    properties: Sequence[str]
    programs: Sequence[str]
    needs: Sequence[str] = ()
    report: str | None = None

    def applies_to(self, executor: str, program: str | None) -> bool:
        """A plain name stands for that executor on either device."""
        applies = super().applies_to
        return applies(executor, program) or applies(executor.removesuffix("+cuda"), program)

    def validate(self, programs: Collection[str] | None) -> None:
        is_finding = self.cause not in (Cause.CRASHED, Cause.UNDECIDED)
        allowed = {
            "executors": [*BUILT_IN, *(f"{name}+cuda" for name in BUILT_IN)],
            "versions": PACKAGES,
            "properties": PROPERTIES if is_finding else [*PROPERTIES, ANY_PROPERTY],
            "programs": self.programs if programs is None else [*programs, GENERATED],
        }
        for key, names in allowed.items():
            if not getattr(self, key) or not set(getattr(self, key)) <= set(names):
                raise ValueError(f"{key} must hold one or more of {', '.join(names)}")
        if self.cause == Cause.UNKNOWN:
            raise ValueError("a fault whose cause is unknown is never a known fault")
        if self.cause not in list(Cause):
            raise ValueError(f"there is no cause {self.cause!r}")
        if not is_finding and not self.message:
            raise ValueError(f"the cause {self.cause!r} needs a message to match")
        re.compile(self.message or "")
        for specifier in self.versions.values():
            SpecifierSet(specifier)


@dataclass(frozen=True)
class KnownFaults:
    """The whole file.

    Attributes:
        newest_tested: By package. Nothing is known of later versions, so they are taken to be like this one.
    """

    faults: Sequence[KnownFault]
    newest_tested: Mapping[str, Version]

    def present_in(self, installed: Mapping[str, Version]) -> list[KnownFault]:
        def holds(package: str, span: str) -> bool:
            return any(release in SpecifierSet(span) for release in self._releases_like(package, installed))

        return [fault for fault in self.faults if all(holds(*each) for each in fault.versions.items())]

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


def parse(text: str, programs: Collection[str] | None = None) -> KnownFaults:
    """`programs` are those that entries may name, if the caller knows them."""
    document = tomllib.loads(text)
    faults = []
    for name, fields in document.get("faults", {}).items():
        try:
            faults.append(KnownFault(name=name, **fields))
            faults[-1].validate(programs)
        except (TypeError, ValueError, re.error) as error:
            raise UsageError(f"known fault {name!r}: {error}") from error
    return KnownFaults(faults, {package: Version(document["newest_tested"][package]) for package in PACKAGES})


@cache
def known_faults() -> KnownFaults:
    return parse(FILE.read_text(encoding="utf-8"))


def faults_known_here() -> list[KnownFault]:
    """Those that the installed versions have."""
    return known_faults().present_in(installed_versions())
