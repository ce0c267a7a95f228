"""Specs as people type them, specs that are meant to hurt, and the schema."""

import contextlib
import json
import re
import sys

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kernelforge import SpecError
from kernelforge.spec import read_spec
from tests.helpers import ROOT, SPECS, build, cli_json
from tests.test_spec import GOOD, ROPES

CLEAN = GOOD + ROPES.removeprefix("kernels:\n")


def swap(old, new):
    return lambda text: text.replace(old, new)


HABITS = {
    "fp16": swap(": float16", ": fp16"),
    "half": swap(": float16", ": half"),
    "torch.float16": swap(": float16", ": torch.float16"),
    "bf16": swap("bfloat16, float32", "bf16, FP32"),
    "quoted numbers": swap("heads: 32, dim_k: 128", "heads: \"32\", dim_k: '128'"),
    "underscores": swap("4096", "4_096"),
    "spaced dots": swap("1..256", "1 .. 256"),
    "a dash": swap("3..10", "3-10"),
    "an en dash": swap("1..8", "1 \u2013 8"),
    "tabs after keys": swap("op: ", "op:\t"),
    "merge keys": lambda text: text.replace("- {batch: 1", "- &a {batch: 1", 1).replace("- {batch", "- {<<: *a, batch"),
    "capitals": str.upper,
    "a title case": swap("dtypes", "Dtypes"),
    "a code fence": lambda text: f"\n```yaml\n{text}```",
    "an indented paste": lambda text: re.sub(r"(?m)^", "    ", text),
    "no-break spaces": swap(" ", "\u00a0"),
    "zero-width spaces": swap("add", "add\u200b"),
    "CRLF": swap("\n", "\r\n"),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("spellings") / "model.YAML"

    def from_bytes(data):
        path.write_bytes(data)
        return read_spec(path)

    return from_bytes


@pytest.mark.parametrize("habit", HABITS)
def test_each_habit_gives_the_same_spec(read, habit):
    assert HABITS[habit](CLEAN) != CLEAN
    assert read(HABITS[habit](CLEAN).encode()) == read(CLEAN.encode())


@given(st.sets(st.sampled_from(list(HABITS))), st.sampled_from(ENCODINGS))
def test_any_mix_of_habits_in_any_encoding_gives_the_same_spec(read, habits, encoding):
    text = CLEAN
    for name, habit in HABITS.items():
        text = habit(text) if name in habits else text
    assert read(text.encode(encoding)) == read(CLEAN.encode())


@pytest.mark.parametrize(
    ("encoding", "damage", "named"),
    [("utf-8", b"\xe9 ", "UTF-8"), ("utf-8-sig", b"\xe9 ", "UTF-8"), ("utf-16-be", b"\xdc\x00", "UTF-16-BE")],
)
def test_bytes_that_are_no_text_are_refused_with_their_line_and_the_encoding(read, encoding, damage, named):
    # In UTF-16, the first comment holds the byte of a line break.
    with pytest.raises(SpecError, match=f"model.YAML:3: not {named} text"):
        read("# \u010a\n\n".encode(encoding) + damage)


def test_a_messy_spec_gives_the_same_release(seeded):
    release = cli_json("ls", "--cache", seeded)["release"]
    text = (
        "```yml\r\nKernels:\r\n\u00a0\u00a0- {OP: Add, dtypes: torch.float, shapes: {rows: 1-8, cols: '1_00'}}\r\n```"
    )
    (path := seeded.parent / "cols100.yml").write_bytes(text.encode("utf-16"))
    assert build(seeded, path)["release"] == release


PIECES = st.text("[]{}:,-&*!<>|#'\"`\n\t .0189ax", max_size=4).map(str.encode) | st.binary(max_size=3)


@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), PIECES), min_size=1, max_size=3))
def test_any_edit_gives_a_spec_or_one_printable_line_with_its_place(read, edits):
    data = CLEAN.encode()
    for at, length, piece in edits:
        data = data[:at] + piece + data[at + length :]
    try:
        assert read(data).requests
    except SpecError as error:
        assert re.match(r".*model\.YAML:[0-9]+: \S", str(error))
        assert str(error).isprintable()


def entry(shapes, more=""):
    return f"{{op: gla_decode, dtypes: half, shapes: {shapes}{more}}}"


def shape(batch="1", heads="1", dim_k="1"):
    return f"{{batch: {batch}, heads: {heads}, dim_k: {dim_k}, dim_v: 1}}"


MANY = str(list(range(1, 2000)))
LAUGHS = ["&a0 [x, x]", *(f"&a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 30))]
MERGES = [f"&m0 {shape()}", *(f"&m{n} {{<<: [{f'*m{n - 1}, ' * 9}]}}" for n in range(1, 30))]
BOMBS = {
    "nested aliases": (f"[{', '.join(LAUGHS)}]", "250,000 values"),
    "nested merges": (entry(f"[{', '.join(MERGES)}]"), "250,000 values"),
    "a wide alias": (entry(f"[&s {shape(heads=str([1] * 3000))}{', *s' * 3000}]"), "250,000 values"),
    "a product of lists": (entry(shape(MANY, MANY, MANY)), "20,000 variants"),
    "a product of points": (entry(shape("1..9999", MANY), f", tune_at: {{batch: {MANY}}}"), "1,000,000 tuning points"),
}


@contextlib.contextmanager
def at_most(calls):
    """A measure of work that, unlike time, is the same on every machine."""
    left = iter(range(calls))
    sys.setprofile(lambda *_: next(left, None) is None and pytest.fail(f"over {calls:,} calls"))
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_by_the_name_of_its_limit_after_little_work(read, bomb):
    kernels, limit = BOMBS[bomb]
    with pytest.raises(SpecError, match=f"limit of {limit}"), at_most(1_000_000):
        read(f"kernels: {kernels}".encode())


@pytest.fixture(scope="module")
def validator():
    schema = json.loads((ROOT / "docs" / "spec.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_published_schema_is_current_and_takes_every_spec_here(validator):
    assert validator.schema == cli_json("schema"), "run `make generated`"
    for text in (CLEAN, *(path.read_text() for folder in (ROOT / "specs", SPECS) for path in folder.iterdir())):
        validator.validate(yaml.safe_load(text))


MISTAKES = [
    ("heads: 32", "head: 32"),
    ("heads: 32", "heads: 1..32"),
    (", dim_v: 128", ""),
    ("op: add", "op: ad"),
    ("op: add", "op: [add, gla_decode]"),
    ("[direct]", "[streaming]"),
    ("broadcast: none", "layout: nt"),
    ("[true, false]", "maybe"),
    ("{batch: [1, 8, 64]}", "{heads: 1}"),
    ("4096", "0"),
    ("sm_90a", "sm_90"),
    ("version: 1", "version: 2"),
]


@pytest.mark.parametrize(("old", "new"), MISTAKES)
def test_the_schema_and_the_reader_refuse_the_same_mistakes(validator, read, old, new):
    assert not validator.is_valid(yaml.safe_load(CLEAN.replace(old, new)))
    with pytest.raises(SpecError):
        read(CLEAN.replace(old, new).encode())
