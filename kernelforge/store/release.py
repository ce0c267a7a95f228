"""A release's manifest: its libraries, and what each one serves."""

from typing import NamedTuple

from kernelforge.keys import Config, Json, Span, Variant
from kernelforge.signature import Signature


class Choice(NamedTuple):
    """A config, and the tuning record that it came from."""

    config: Config
    #: The GPU model of the record, or None for the op's untuned default.
    tuned_on: str | None = None
    #: Whether the record was made for other kernel source.
    stale: bool = False


def describe_origin(tuned_on: str | None, stale: bool) -> str:
    return "untuned default" if tuned_on is None else f"tuned on {tuned_on}" + " (stale)" * stale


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
    """The native library of one op for one target."""

    target: str
    #: The CPU architecture of its host code.
    machine: str
    #: A digest of everything that shaped its bytes.
    key: str
    checksum: str
    signature: Signature
    served: tuple[Served, ...]

    @property
    def op(self) -> str:
        return self.signature.op

    @property
    def filename(self) -> str:
        return f"{self.op}-{self.target}-{self.checksum[:16]}.so"

    def to_json(self) -> Json:
        served = [item.to_json() for item in self.served]
        return {**self._asdict(), "signature": self.signature.to_json(), "served": served}

    @staticmethod
    def from_json(data: Json) -> "Library":
        if not (data["target"] + data["checksum"]).replace("_", "").isalnum():
            raise ValueError("a library's name is not plain")
        signature, served = Signature.from_json(data["signature"]), tuple(map(Served.from_json, data["served"]))
        return Library(data["target"], data["machine"], data["key"], data["checksum"], signature, served)


class Release(NamedTuple):
    id: str
    libraries: tuple[Library, ...]
