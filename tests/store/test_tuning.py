from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelforge import CacheError
from kernelforge.keys import Config, Key
from kernelforge.store.tuning import Record, Timing, merge_records, read_records, write_records


def record(rows, microseconds=1.0):
    config, gpu = Config.of("direct", lanes=1), "Some GPU"
    key = Key("add", "float32", (), (("rows", rows), ("cols", 8)))
    return Record(gpu, "cpu", key, ("direct",), (Timing(config, microseconds, 0.5),), "source", {"tilelang": "1"})


def test_records_are_sorted_one_to_a_line_and_the_later_one_wins(tmp_path):
    write_records(tmp_path, [record(10), record(2)])
    write_records(tmp_path, [record(10, 0.5), record(3)])
    assert read_records(tmp_path, "add") == [record(2), record(3), record(10, 0.5)._replace(revision=2)]
    (path,) = tmp_path.glob("*/*")
    assert (path.relative_to(tmp_path).as_posix(), len(path.read_text().splitlines())) == ("some-gpu/add.json", 5)


def test_fingerprints_are_added_keys_and_outlast_a_copy_that_lacks_them(tmp_path):
    full = record(1)._replace(source="a", fingerprints={"direct(lanes=1)": "1f"}, searched_code={"direct": "2e"})
    for folder, order in (("one", [full, record(1)]), ("other", [record(1), full])):
        for each in order:
            merge_records(tmp_path / folder, [each])
        assert read_records(tmp_path / folder, "add") == [full]
    assert (tmp_path / "one" / "some-gpu" / "add.json").read_text().startswith('{"format": 1,')


def test_racing_writers_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rows: write_records(tmp_path, [record(rows)]), range(1, 101)))
    assert [item.key.size("rows") for item in read_records(tmp_path, "add")] == list(range(1, 101))


def test_a_writer_that_died_with_the_file_claimed_loses_nothing(tmp_path):
    write_records(tmp_path, [record(1)])
    (tmp_path / "some-gpu" / "add.json").rename(tmp_path / "some-gpu" / "add.json.0123456789abcdef")
    assert read_records(tmp_path, "add") == [record(1)]
    write_records(tmp_path, [record(2)])
    assert read_records(tmp_path, "add") == [record(1), record(2)]
    assert [path.name for path in tmp_path.glob("*/*")] == ["add.json"]


def test_a_users_backup_is_neither_read_nor_removed(tmp_path):
    write_records(tmp_path, [record(1)])
    backup = tmp_path / "some-gpu" / "add.json.bak"
    backup.write_text("mine")
    write_records(tmp_path, [record(2)])
    assert len(read_records(tmp_path, "add")) == 2
    assert backup.read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "message"), [("{", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "has format 2")]
)
def test_an_unreadable_file_is_named_and_never_overwritten(tmp_path, text, message):
    path = tmp_path / "some-gpu" / "add.json"
    path.parent.mkdir()
    path.write_text(text)
    for action in (lambda: read_records(tmp_path, "add"), lambda: write_records(tmp_path, [record(1)])):
        with pytest.raises(CacheError, match=rf"add\.json {message}"):
            action()
    assert path.read_text() == text
