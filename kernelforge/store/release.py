"""A release's manifest: its libraries, and what each one serves."""

import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kernelforge.keys import Config, Json, Span, Variant
from kernelforge.signature import Signature
from kernelforge.store.programs import Listing
from kernelforge.targets import best_target

#: The format of what is built today, and the newest that can be read.
FORMAT = 2
FIRST_FORMAT = 1

#: What a recording's library has for a signature. Each of its programs has its own parameters.
NO_CALL = Signature("recorded", "", (), (), (), (), (), (), (), (), False, (), ())

_WORD = re.compile(r"[A-Za-z0-9_]{1,40}")
_DIGEST = re.compile(r"[0-9a-f]{64}")


class Choice(NamedTuple):
    """A config, and the tuning record that it came from."""

    config: Config
    #: The GPU model of the record, or None for the op's untuned default.
    tuned_on: str | None = None
    #: Whether the config's generated code has changed since the record was made.
    stale: bool = False


def describe_origin(tuned_on: str | None, stale: bool) -> str:
    if tuned_on is None:
        return "untuned default"
    return f"tuned on {tuned_on} (stale)" if stale else f"tuned on {tuned_on}"


class Bucket(NamedTuple):
    spans: tuple[Span, ...]
    choice: Choice

    def to_json(self) -> Json:
        return {"spans": self.spans, **self.choice._asdict(), "config": self.choice.config.to_json()}

    @staticmethod
    def from_json(data: Json) -> "Bucket":
        choice = Choice(Config.from_json(data["config"]), data["tuned_on"], data["stale"])
        return Bucket(tuple(Span(*span) for span in data["spans"]), choice)


class Served(NamedTuple):
    """A variant that a spec gave, cut into buckets."""

    spec: str
    variant: Variant
    buckets: tuple[Bucket, ...]

    def to_json(self) -> Json:
        return {"spec": self.spec, **self.variant.to_json(), "buckets": [item.to_json() for item in self.buckets]}

    @staticmethod
    def from_json(data: Json) -> "Served":
        return Served(data["spec"], Variant.from_json(data), tuple(map(Bucket.from_json, data["buckets"])))


class Library(NamedTuple):
    """The native library of one op, or of some of a recording's programs, for one target."""

    target: str
    #: The CPU architecture of its host code.
    machine: str
    #: A digest of everything that shaped its bytes.
    key: str
    checksum: str
    signature: Signature
    served: tuple[Served, ...]
    #: The oldest glibc that loads it, and the major version of CUDA that a driver must support, if any.
    glibc: tuple[int, int] = (0, 0)
    cuda: int = 0
    #: The keys of the objects that it was linked from.
    objects: tuple[str, ...] = ()
    #: The indices of the kernels that a call tries: for each bucket in turn, with each choice of implied options.
    routes: Sequence[Sequence[int]] = ()
    #: The parts of its key but for `served`, by name, so that a later build can say which of them changed.
    parts: Mapping[str, str] = MappingProxyType({})
    #: Where its op came from, unless that is built in.
    plugin: str = ""
    #: For each of its objects, by key, the fingerprints of the kernels. A build needs them after `pull`, which brings
    #: no objects.
    fingerprints: Mapping[str, Sequence[str]] = MappingProxyType({})
    #: The programs in it that a whole program can ask for: those of a recording, or of a `jit` entry.
    programs: tuple[Listing, ...] = ()
    #: The name of the recording that it is a part of, if it is not an op's.
    recording: str = ""
    #: The format that it was built in. It keeps that in every later release that holds it.
    format: int = FORMAT
    #: For an earlier format: the signature as that format spells it, so that its entry is written back unchanged.
    stored_signature: Json | None = None

    @property
    def op(self) -> str:
        return self.signature.op

    @property
    def filename(self) -> str:
        return f"{self.op}-{self.target}-{self.checksum[:16]}.so"

    def to_json(self) -> Json:
        data = self._asdict()
        data["signature"] = data.pop("stored_signature") or self.signature.to_json()
        data["served"] = [item.to_json() for item in self.served]
        data["parts"] = dict(self.parts)
        data["fingerprints"] = dict(self.fingerprints)
        data["programs"] = [listing.to_json() for listing in self.programs]
        # Format 1 has no entry for these where they are at their defaults.
        for name in ("plugin", "fingerprints", "programs", "recording"):
            if not data[name]:
                del data[name]
        if self.format == FIRST_FORMAT:
            del data["format"]
        return data

    @staticmethod
    def all_from_json(entries: Iterable[Json]) -> tuple["Library", ...]:
        """A manifest may come from anywhere, so all in it that goes into a path must be plain."""
        libraries: list[Library] = []
        previous: Json = {}
        for data in entries:
            names = [(_WORD, data["target"]), (_WORD, data["machine"]), (_DIGEST, data["checksum"])]
            for pattern, name in (*names, *((_DIGEST, key) for key in data["objects"])):
                if not pattern.fullmatch(name):
                    raise ValueError(f"{name!r} is not a plain name")
            # An op's libraries for several targets are neighbours, and mostly alike.
            if libraries and data["signature"] == previous["signature"]:
                signature = libraries[-1].signature
            else:
                signature = Signature.from_json(data["signature"])
            if libraries and data["served"] == previous["served"]:
                served = libraries[-1].served
            else:
                served = tuple(map(Served.from_json, data["served"]))
            major, minor = map(int, data["glibc"])
            built_in = int(data.get("format", FIRST_FORMAT))
            libraries.append(
                Library(
                    target=data["target"],
                    machine=data["machine"],
                    key=data["key"],
                    checksum=data["checksum"],
                    signature=signature,
                    served=served,
                    glibc=(major, minor),
                    cuda=int(data["cuda"]),
                    objects=tuple(data["objects"]),
                    routes=data["routes"],
                    parts=data["parts"],
                    plugin=str(data.get("plugin", "")),
                    fingerprints=dict(data.get("fingerprints", {})),
                    programs=tuple(map(Listing.from_json, data.get("programs", ()))),
                    recording=str(data.get("recording", "")),
                    format=built_in,
                    stored_signature=data["signature"] if built_in < FORMAT else None,
                )
            )
            previous = data
        return tuple(libraries)


class Release(NamedTuple):
    id: str
    libraries: tuple[Library, ...]

    @property
    def format(self) -> int:
        """The oldest format that can hold it."""
        return max((library.format for library in self.libraries), default=FIRST_FORMAT)

    @property
    def op_libraries(self) -> list[Library]:
        return [library for library in self.libraries if not library.recording]

    @property
    def targets(self) -> list[str]:
        return sorted({library.target for library in self.libraries})

    @property
    def specs(self) -> set[tuple[str, str]]:
        """The name of each spec and recording, with that of each target that it was built for."""
        recordings = {(library.recording, library.target) for library in self.libraries if library.recording}
        return recordings | {(item.spec, library.target) for library in self.libraries for item in library.served}

    def library_for(self, op: str, capability: tuple[int, int]) -> Library | None:
        """The one that serves an op on a device."""
        built = {library.target: library for library in self.op_libraries if library.op == op}
        return built[target.name] if (target := best_target(capability, built)) else None


#: What a cache that has never been built serves.
NO_RELEASE = Release("", ())
