"""Reading a spec's `jit` entries, and refusing bad ones."""

import json
import re

import pytest

from tests.existing.entries import ENTRIES, SOURCE, spec_of
from tests.existing.helpers import FEATURES, command, write
from tests.helpers import ROOT, cli, cli_json, write_spec

ARGS = "args: {M: 1, N: 4, dtype: float32"
BAD_ENTRIES = {
    "jit: functions.py": "jit must be module:function or file.py:function",
    "jit: 'nothing.py:affine'": "there is no file",
    "jit: 'no_such_package.gemm:affine'": "cannot import no_such_package.gemm: ModuleNotFoundError",
    "jit: 'functions.py:afine'": 'has no function "afine" (did you mean "affine"?)',
    "jit: 'functions.py:FACTOR'": "is of the type int, and not a function",
    "jit: 'functions.py:raising'": "functions.py:{line}: ValueError: no such tile",
    "jit: 'functions.py:branching', args: {M: 2}": "returns a NoneType, and not a T.prim_func",
    "jit: 'functions.py:branching', dynamic: {M: 1..2}": "a symbol for M, list the values under `args`",
    "jit: 'functions.py:either', args: {first: [true, false]}": "give each an entry with its own name",
    "jit: 'functions.py:affine', args: {M: 1, N: 4}": 'needs "dtype" under args, dynamic or tune',
    f"jit: 'functions.py:affine', {ARGS}, rellu: true}}": 'has no argument "rellu" (did you mean "relu"?)',
    f"jit: 'functions.py:affine', {ARGS}, relu: yes}}": "write a plain number, true, false or null",
    f"jit: 'functions.py:affine', {ARGS}, step: 010}}": "write a plain number",
    f"jit: 'functions.py:affine', {ARGS}, relu: [1, true]}}": "which a call could not tell apart",
    f"jit: 'functions.py:affine', {ARGS}, step: [[1]]}}": "must be a number, a boolean, null or a string",
    f"jit: 'functions.py:affine', {ARGS}, step: 1..99999999}}": "over the limit of 4,096 values",
    f"jit: 'functions.py:affine', {ARGS}, step: 1..99, relu: 1..99}}": "more than the limit of 4,096",
    f"jit: 'functions.py:affine', {ARGS}}}, tune: {{N: 2}}": "N is under more than one of",
    f"jit: 'functions.py:affine', {ARGS}}}, dynamic: {{K: 2}}": 'has no run-time size "K"',
    f"jit: 'functions.py:affine', {ARGS}}}, reference: 'functions.py:gone'": 'has no function "gone"',
    f"jit: 'functions.py:affine', {ARGS}}}, name: supports": "cannot name an op",
    f"jit: 'functions.py:affine', {ARGS}}}, dtypes: float32": 'a jit entry has no key "dtypes"',
    "jit: 'functions.py:in_two_steps', args: {n: 4, m: 4}": 'has no argument "m"',
    "jit: 'functions.py:in_two_steps', args: {n: 4, x: 4}": "x is passed by each call",
    "jit: 'functions.py:in_two_steps'": "constexpr variable `n`",
    f"jit: '{FEATURES}:gathering'": "through a table of pointers",
}


@pytest.mark.parametrize("entry", BAD_ENTRIES)
def test_a_bad_entry_is_refused_with_its_line_and_the_cause(tmp_path, entry):
    spec = spec_of(tmp_path, entry)
    result = cli("check", spec, "--json", status=2)
    line = len((tmp_path / "functions.py").read_text().splitlines())
    assert result.stdout == ""
    assert f"{spec}:2: " in result.stderr
    assert BAD_ENTRIES[entry].replace("{line}", str(line)) in result.stderr


def test_two_folders_with_a_helper_of_one_name_are_refused(tmp_path):
    for name in ("a", "b"):
        write(tmp_path / name / "functions.py", f"import helper_of_both\n{SOURCE}")
        (tmp_path / name / "helper_of_both.py").touch()
    specs = [write_spec(tmp_path / name, name, f"name: {name}, jit: 'functions.py:picked'") for name in ("a", "b")]
    assert "each have a module helper_of_both" in command("check", *specs, status=2).stderr


def test_entries_of_one_name_must_be_of_one_function(tmp_path):
    spec = spec_of(tmp_path, ENTRIES[1], "name: affine, jit: 'functions.py:picked'")
    assert f"{spec}:3: another entry is named affine" in cli("check", spec, status=2).stderr


def test_the_documented_entry_is_valid(tmp_path):
    source = """
        from tests.existing.features import product

        def matmul(M, N, K, block_M, dtype="float16", relu=False, block_N=64, num_stages=2):
            return product(M, N, K, dtype)
    """
    write(tmp_path / "my_kernels" / "gemm.py", source)
    (example,) = re.findall(r"```yaml\n([^`]*jit: [^`]*)```", (ROOT / "docs/reference/existing_kernels.md").read_text())
    (tmp_path / "spec.yaml").write_text(example)
    assert cli_json("check", tmp_path / "spec.yaml")["specs"][0]["ops"] == {"matmul": 4}


def test_the_schema_takes_these_entries(tmp_path):
    import jsonschema
    import yaml

    schema = json.loads(cli("schema").stdout)
    jsonschema.validate(yaml.safe_load(spec_of(tmp_path, *ENTRIES).read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"kernels": [{"jit": "a:b", "shapes": {}}]}, schema)
