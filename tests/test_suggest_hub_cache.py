"""suggest --model with the id of a model in Hugging Face's cache."""

import json

import huggingface_hub
import pytest

from tests.helpers import cli

#: Each variable that moves the cache, strongest first, and where the cache is within the folder that it names.
PLACES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}
MAIN, OTHER = "a" * 40, "b" * 40


def write_config(folder, hidden):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "float16", "hidden_size": hidden}))


def add_model(hub):
    repository = hub / "models--some-lab--Tiny-1.5B"
    write_config(repository / "snapshots" / MAIN, 640)
    write_config(repository / "snapshots" / OTHER, 1280)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN)
    found = huggingface_hub.try_to_load_from_cache("some-lab/Tiny-1.5B", "config.json", cache_dir=hub)
    assert found == str(repository / "snapshots" / MAIN / "config.json")
    return repository


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return add_model(tmp_path / "hub")


@pytest.mark.parametrize("variable", PLACES)
def test_an_id_gives_the_main_branch_wherever_the_cache_is(tmp_path, monkeypatch, variable):
    for name in PLACES:
        monkeypatch.setenv(name, str(tmp_path / name))
    for stronger in list(PLACES)[: list(PLACES).index(variable)]:
        monkeypatch.delenv(stronger)
    add_model(tmp_path / variable / PLACES[variable])
    assert "cols: 640}" in cli("suggest", "--model", "some-lab/Tiny-1.5B").stdout


def test_a_folder_wins_over_an_id(repository, tmp_path):
    write_config(tmp_path / "some-lab" / "Tiny-1.5B", 320)
    assert "cols: 320}" in cli("suggest", "--model", "some-lab/Tiny-1.5B").stdout


def test_an_id_that_is_not_cached_is_an_error_that_names_the_cache_and_any_near_id(repository):
    error = cli("suggest", "--model", "some-lab/Large", status=2).stderr
    assert error.startswith(f"some-lab/Large: no such file or folder, and no such model in {repository.parent}; ")
    assert "(did you mean some-lab/Tiny-1.5B?)" in cli("suggest", "--model", "tiny-1.5b", status=2).stderr


@pytest.mark.parametrize("lost", ["refs/main", f"snapshots/{MAIN}/config.json"])
def test_a_cached_model_with_no_config_of_the_main_branch_takes_no_other_snapshot(repository, lost):
    (repository / lost).unlink()
    assert "has no config.json of the main branch" in cli("suggest", "--model", "some-lab/Tiny-1.5B", status=2).stderr
