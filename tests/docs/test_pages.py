"""The manual's commands run, its links lead somewhere, and it names each command and flag rightly."""

import re
import shlex

import click
import pytest

from kernelforge.cli import main
from tests.docs.pages import BLOCK, PAGES, ROOT, blocks, run
from tools import plot_step

COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}
NOT_COMMANDS = {"kernelforge is off", "kernelforge release "}


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def flags(command):
    return {name for each in command.params if isinstance(each, click.Option) for name in each.opts}


@pytest.mark.slow
@each_of([page for page in PAGES if any(block.is_run for block in blocks(page))])
def test_commands_run(page, device, tmp_path):
    done = run(page, tmp_path, on_gpu=device == "cuda")
    assert done.returncode == 0, done.stdout


@each_of(PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))]
    assert broken == []


def test_the_readme_leads_to_every_page():
    reached, pending = set(), [ROOT / "README.md"]
    while pending:
        reached.add(page := pending.pop())
        pending += [path for path, _ in links(page) if path in PAGES and path not in reached]
    assert reached == set(PAGES)


@each_of(PAGES)
def test_commands_that_are_not_run_exist_and_have_their_flags(page):
    lines = [line for block in blocks(page) if block.language in ("sh", "text") for line in block.text.splitlines()]
    for line in [*lines, *re.findall(r"`([^`]*)`", prose(page))]:
        if line not in NOT_COMMANDS and (found := re.match(r"(?:\w+=\S+ )*kernelforge ([a-z]+)(?: |$)(.*)", line)):
            assert found[1] in COMMANDS, line
            own = shlex.join(shlex.split(found[2], comments=True)).partition("-- ")[0]
            assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", own)) <= flags(COMMANDS[found[1]]) | {"--help"}, line


@pytest.mark.parametrize("model", plot_step.MODELS)
def test_the_plot_is_of_the_current_figures(model):
    drawn = (ROOT / "docs" / "decode_step.svg").read_text(encoding="utf-8")
    labels = [step.speed_up for step in plot_step.read_steps(model)]
    assert len(labels) == 3
    assert re.search(".*".join(f">{re.escape(text)}<" for text in (*labels, model)), drawn, re.S), (
        "run `make generated`"
    )


def test_the_reference_names_every_command_and_flag():
    text = (ROOT / "docs" / "reference" / "commands.md").read_text(encoding="utf-8")
    for name, command in COMMANDS.items():
        assert f"kernelforge {name}" in text
        for option in (each for each in command.params if isinstance(each, click.Option)):
            assert any(re.search(f"{flag}(?![a-z-])", text) for flag in option.opts), (name, option.opts)
