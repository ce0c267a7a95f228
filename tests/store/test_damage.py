"""Every kind of file in a cache, damaged in every way: verify names it, and build repairs it."""

import json

import pytest

import kernelforge
from kernelforge import CacheError
from kernelforge.store import tuning
from kernelforge.store.cache import Cache
from tests.helpers import add_spec, build, cli, contents, flip, serves
from tests.store.test_tuning import record


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


DAMAGES = {"truncated": truncate, "flipped": flip, "emptied": lambda path: path.write_bytes(b"")}
DAMAGES["deleted"] = lambda path: path.unlink()
FILES = {
    "format": lambda cache: cache.format_path,
    "generation": lambda cache: cache.generation_path(2),
    "spare": lambda cache: cache.generation_path(2, "spare"),
    "manifest": lambda cache: cache.manifest_path(cache.current().id),
    "library": lambda cache: cache.library_path(cache.current().libraries[0]),
    "object": lambda cache: cache.object_path(cache.current().libraries[0].objects[0]),
}


@pytest.mark.cold
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", FILES)
def test_a_damaged_file_is_named_and_then_restored_to_the_byte(seeded, kind, damage):
    # The build that repairs names only the older spec, so the newer one survives by the cache alone.
    build(seeded, add_spec(seeded, 8))
    before, path = contents(seeded), FILES[kind](Cache(seeded))
    DAMAGES[damage](path)
    is_spare_part = kind in ("spare", "object")
    assert f"{path} is " in cli("verify", "--cache", seeded, status=not (is_spare_part and damage == "deleted")).stderr
    if is_spare_part or (kind, damage) == ("format", "deleted"):
        assert serves(seeded, 8)
    else:
        with pytest.raises(CacheError) as error:
            kernelforge.load(seeded)
        assert str(error.value).startswith(f"{path} is damaged")

    build(seeded, add_spec(seeded, 100))
    assert serves(seeded, 8)
    if (kind, damage) == ("object", "deleted"):
        # It is compiled again only once a library needs linking.
        assert build(seeded, add_spec(seeded, 9))["compiled"] == 1
        assert path.read_bytes() == before[f"objects/{path.name}"]
    else:
        assert contents(seeded) == before
    assert cli("verify", "--cache", seeded).stderr == ""


def test_no_flipped_bit_of_a_generation_changes_what_is_served(seeded):
    cache = Cache(seeded)
    path, wanted = cache.generation_path(1), cache.generation(1)
    data = path.read_bytes()
    for bit in range(8 * len(data)):
        path.write_bytes((int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little"))
        try:
            assert cache.generation(1) == wanted
        except CacheError as error:
            assert str(error).startswith(str(path))


def test_with_both_copies_lost_a_build_starts_from_the_release_before_and_says_so(seeded):
    build(seeded, add_spec(seeded, 8))
    for kind in ("spare", "manifest"):
        flip(FILES[kind](Cache(seeded)))
    stderr = cli("build", add_spec(seeded, 9), "--target", "cpu", "--cache", seeded).stderr
    assert "build again any spec that only it held" in stderr
    assert [serves(seeded, cols) for cols in (100, 8, 9)] == [True, False, True]


def break_a_line(path):
    path.write_text(path.read_text().replace('"rows": 2,', '"rows": 2-'))


@pytest.mark.parametrize(("damage", "kept"), [(truncate, [1]), (break_a_line, [1, 3]), (DAMAGES["emptied"], [])])
def test_damaged_tuning_records_are_named_and_all_that_is_left_is_kept(seeded, damage, kept):
    tuning.write_records(seeded / "tuning", map(record, (1, 2, 3)))
    (path,) = tuning.record_files(seeded / "tuning")
    damage(path)
    damaged = path.read_bytes()
    assert (
        f"{path} is damaged" in json.loads(cli("verify", "--cache", seeded, "--json", status=1).stdout)["problems"][0]
    )
    assert f"kept {len(kept)} of its" in cli("build", add_spec(seeded, 8), "--target", "cpu", "--cache", seeded).stderr
    assert tuning.read_records(seeded / "tuning", "add") == list(map(record, kept))
    assert [copy.read_bytes() for copy in path.parent.glob("*.damaged-*")] == [damaged]
    cli("verify", "--cache", seeded)
