"""Keeps the result of a probe in a file, for later sessions on the same part and software."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import parts
from rocmtune.core.session import places
from rocmtune.core.session.records import Environment, RoofLimit

FORMAT_VERSION = 1


def part_name(name: str, compute_units: int | None, memory_bytes: int | None) -> str:
    """Returns one name for a part that drivers spell in several ways."""
    part = parts.identify(name, compute_units, memory_bytes)
    return part.name if part else name or "an unnamed device"


@dataclass(frozen=True)
class ProbeKey:
    """The hardware and runtime for which a probe holds. Its `repr` names the cache's file."""

    part: str
    arch: str
    compute_units: int
    partition: str | None
    runtime: str

    @classmethod
    def of(cls, environment: Environment) -> "ProbeKey":
        tool = {"rocm": "hip", "cuda": "cuda", "cpu": "torch"}[environment.kind]
        return cls(
            part_name(environment.name, environment.compute_units, environment.memory_bytes),
            environment.arch,
            environment.compute_units,
            environment.partition,
            f"{tool} {environment.toolchain.get(tool)}",
        )


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The compute and memory rates that were measured on one device."""

    format_version: int = FORMAT_VERSION
    key: ProbeKey
    host: str = field(default_factory=socket.gethostname)
    flops: dict[str, RoofLimit]
    streams: dict[str, float]
    """Maps each way of streaming memory to its rate in bytes per second."""
    notes: list[str] = field(default_factory=list)


_LARGEST_BYTES = 1 << 20
_PROBES = TypeAdapter(Probe)


def path_for(key: ProbeKey) -> Path:
    return places.data_folder() / "probes" / f"{places.digest(repr(key).encode())}.json"


def as_json(probe: Probe) -> str:
    return _PROBES.dump_json(probe, indent=2).decode() + "\n"


def read(path: Path) -> Probe:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise InputError(f"{path}: larger than the limit of {_LARGEST_BYTES >> 20} MiB")
        probe = _PROBES.validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InputError(f"{path} is not the output of `rocmtune probe --json`: {cause}") from None
    if probe.format_version != FORMAT_VERSION:
        raise InputError(f"{path} has format {probe.format_version}; upgrade rocmtune to read it")
    rates = [*(limit.value for limit in probe.flops.values()), *probe.streams.values()]
    if not all(0 < rate < float("inf") for rate in rates):
        raise InputError(f"{path} holds a rate that is not a positive number")
    return probe


def cached() -> list[Probe]:
    """Returns the stored probes, newest first.

    One that cannot be read is passed over, as the tables can stand in for it.
    """
    probes = []
    paths = places.data_folder().glob("probes/*.json")
    for path in sorted(paths, key=lambda path: path.lstat().st_mtime, reverse=True):
        try:
            probes.append(read(path))
        except InputError:
            continue
    return probes


def find(environment: Environment) -> Probe | None:
    key = ProbeKey.of(environment)
    return next((probe for probe in cached() if probe.key == key), None)
