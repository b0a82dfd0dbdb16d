"""The reader of the list in reliances.toml, and its check against a package's source."""

import functools
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path

import tomlkit

from rocmtune.core.backends.reliances.package_source import PackageSource
from rocmtune.core.hardware import stacks

_RELIANCE = re.compile(r"(?P<name>[\w./*-]+)(?:\((?P<arguments>.*)\)| says (?P<text>.+))?")
_ANY_NAME = "_"


@dataclass(frozen=True)
class Reliance:
    """A reliance is one line of the list, whose forms reliances.toml explains."""

    name: str
    arguments: tuple[str, ...] | None = None
    text: str | None = None

    @classmethod
    def alternatives_in(cls, line: str) -> list["Reliance"]:
        found = []
        for each in line.split(" | "):
            if not (match := _RELIANCE.fullmatch(each)):
                raise ValueError(f"{each!r} has none of the forms of a reliance")
            listed = match["arguments"]
            arguments = None if listed is None else tuple(re.findall(r"\w+=?", listed))
            found.append(cls(match["name"], arguments, match["text"]))
        return found

    def problem_in(self, source: PackageSource) -> str | None:
        try:
            return self._problem_of_file(source) if "/" in self.name else self._problem(source)
        except (OSError, SyntaxError, ImportError, ValueError) as error:
            return f"the source of {self.name} cannot be read: {error}"

    def _is_said_in(self, text: str) -> bool:
        """Matches whole words, since the name of one variable is often the start of another's."""
        return re.search(rf"(?<![\w-]){re.escape(str(self.text))}(?![\w-])", text) is not None

    def _problem_of_file(self, source: PackageSource) -> str | None:
        if not (files := source.files(self.name)):
            return f"the file {self.name} is missing"
        if self.text and not any(self._is_said_in(file.read_text()) for file in files):
            return f"{self.name} does not have the text {self.text!r}"
        return None

    def _problem(self, source: PackageSource) -> str | None:
        found = source.find(self.name)
        if found is None:
            return f"{self.name} is missing"
        if self.text and not any(map(self._is_said_in, source.strings_in(found))):
            return f"{self.name} does not have the text {self.text!r}"
        if self.arguments is None:
            return None
        if (signature := source.signature_of(found)) is None:
            return f"{self.name} is not a function or a class"
        ordered = [name for name in self.arguments if not name.endswith("=")]
        named = {name[:-1]: None for name in self.arguments if name.endswith("=")}
        try:
            bound = signature.bind(*ordered, **named).arguments
        except TypeError as error:
            return f"{self.name} cannot be called as rocmtune calls it: {error}"
        for theirs, ours in bound.items():
            if isinstance(ours, str) and ours not in (theirs, _ANY_NAME):
                return f"{self.name} takes {theirs} where rocmtune passes {ours}"
        return None


@dataclass(frozen=True)
class Feature:
    """A feature is something that rocmtune does with a package, with what it needs for that."""

    what: str
    needs: Sequence[str]
    providers: Sequence[str] = ()
    """These `subject/provider` patterns match the rows of `doctor` that depend on it."""
    since: str = ""
    """This is the first release that has it, if that is later than the oldest one claimed."""

    def problems_in(self, source: PackageSource) -> list[str]:
        found = []
        for line in self.needs:
            problems = [each.problem_in(source) for each in Reliance.alternatives_in(line)]
            if all(problems):
                found.append(str(problems[0]))
        return found

    def serves(self, subject: str, provider: str) -> bool:
        return any(fnmatchcase(f"{subject}/{provider}", each) for each in self.providers)


@dataclass(frozen=True)
class Package:
    """A package is one library's part of the list."""

    name: str
    title: str
    features: Sequence[Feature]
    written_routes: str
    """These are its rules that rocmtune restates, because it cannot be asked about them."""
    routes_read_in: Sequence[str]
    """Those rules were compared with the source of these releases or commits."""
    releases: Sequence[str] = ()
    """CI checks these published releases."""

    def routes_hold_for(self, version: str) -> bool:
        """Returns whether the rules were compared with that version.

        A build from git has `+g` and a part of its commit in its version.
        """
        release, _, build = version.partition("+")
        commit = re.match(r"g([0-9a-f]{7})", build)
        return any(
            each == release or (commit and each.startswith(commit[1]))
            for each in self.routes_read_in
        )


@dataclass(frozen=True)
class Checked:
    """This is the result of checking one copy of a package."""

    package: Package
    version: str
    broken: Sequence[tuple[Feature, list[str]]]
    """This holds each feature that lacks something, with what it lacks."""

    @property
    def summary(self) -> str:
        count = sum(len(feature.needs) for feature in self.package.features)
        met = count - sum(len(problems) for _, problems in self.broken)
        return f"{self.package.title} {self.version} has {met} of the {count} things relied on"

    @property
    def warnings(self) -> list[str]:
        package, named = self.package, f"{self.package.title} {self.version}"
        found = [
            f"{named} does not suit {feature.what}: {problem}"
            for feature, problems in self.broken
            for problem in problems
        ]
        if not package.routes_hold_for(self.version):
            found.append(
                f"the routes for {package.written_routes} are unchecked on {named}; they are "
                f"written by hand from {', '.join(package.routes_read_in)}"
            )
        return found

    def why_not(self, subject: str, provider: str) -> str | None:
        return next((why[0] for each, why in self.broken if each.serves(subject, provider)), None)


@functools.cache
def packages() -> dict[str, Package]:
    listed = tomlkit.loads((resources.files(__package__) / "reliances.toml").read_text()).unwrap()
    return {
        name: Package(name, **entry | {"features": [Feature(**f) for f in entry["features"]]})
        for name, entry in listed.items()
    }


def check(package: Package, folder: Path, version: str) -> Checked:
    """Checks the copy of a package whose `__init__.py` is in `folder`."""
    source = PackageSource(_folders_of(package, folder))
    problems = [(feature, feature.problems_in(source)) for feature in package.features]
    return Checked(package, version, [pair for pair in problems if pair[1]])


def check_the_installed() -> list[Checked]:
    found = []
    for name, package in packages().items():
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            version = stacks.version_of(name) or "(of an unknown version)"
            found.append(check(package, Path(spec.origin).parent, version))
    return found


def _folders_of(package: Package, folder: Path) -> Mapping[str, Path]:
    if package.name != "aiter":
        return {package.name: folder}
    # Its tuners and kernel lists are beside a checkout's package, and in aiter_meta in a wheel.
    places = [os.environ.get("AITER_META_DIR"), folder.parent / "aiter_meta", folder.parent]
    meta = next((Path(p) for p in places if p and Path(p, "csrc").is_dir()), folder.parent)
    return {"aiter": folder, "csrc": meta / "csrc", "hsa": meta / "hsa"}
