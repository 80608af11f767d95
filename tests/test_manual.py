"""The manual is short, names only flags that exist, and its links lead somewhere. Its reference follows the code."""

import argparse
import contextlib
import fnmatch
import functools
import math
import re
from pathlib import Path
from unittest import mock

import pytest

from megamm.commands import main as commands
from megamm.flags.parser import parse_flags
from tests.support.flags import HONOURED
from tools import reference

from megatron.training.arguments import add_megatron_arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = sorted(reference.FOLDER.glob("*.md"))
MOST_LINES = 2350
FLAG = re.compile(r"(?<![\w#-])--[a-z][a-z0-9*-]*")
CODE = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)
# Of torchrun, sbatch, pip, nsys, pytest, vLLM and SGLang.
OTHER_PROGRAMS = {"--nproc-per-node", "--nodes", "--gpus-per-node", "--wrap", "--no-deps", "--capture-range", "--gpu"}
OTHER_PROGRAMS |= {"--max-restarts", "--time", "--signal", "--requeue", "--open-mode"}
OTHER_PROGRAMS |= {"--model-path", "--speculative-config", "--speculative-algorithm"}
OTHER_PROGRAMS |= {"--speculative-draft-model-path", "--speculative-num-draft-tokens"}


def declared_by(start):
    """The flags that `start` adds to any parser."""
    flags, add = set(), argparse._ActionsContainer._add_action

    def record(container, action):
        flags.update(action.option_strings)
        return add(container, action)

    with mock.patch.object(argparse._ActionsContainer, "_add_action", record), contextlib.suppress(SystemExit):
        start()
    return flags


@functools.cache
def megatrons_flags():
    return declared_by(lambda: add_megatron_arguments(argparse.ArgumentParser()))


@functools.cache
def flags_of(program):
    if program in commands._COMMANDS:
        flags = declared_by(lambda: commands.main([program, "--help"]))
    else:
        flags = declared_by(lambda: parse_flags([], task="draft" if program == "pretrain_draft" else None))
    if megatrons_flags() <= flags:
        flags -= megatrons_flags() - HONOURED
    return flags | {f"--no-{flag[2:]}" for flag in flags & {"--bf16"}}  # as the manual turns off a file's switch


@functools.cache
def all_flags():
    scripts = [*(ROOT / "benchmarks").rglob("*.py"), *(ROOT / "examples").rglob("*.py"), *ROOT.glob("tools/*/*.py")]
    own = {flag for path in scripts for flag in re.findall(r'add(?:_argument)?\(\s*"(--[\w-]+)"', path.read_text())}
    programs = ("pretrain_vlm", "pretrain_draft", *commands._COMMANDS)
    return own.union({"--version"}, OTHER_PROGRAMS, *map(flags_of, programs))


def unknown_flags(text):
    """A paragraph about refusals may name Megatron's other flags, and a command line only its own program's."""
    unknown = set()
    for paragraph in text.split("\n\n"):
        known = all_flags() | megatrons_flags() if "refus" in paragraph.lower() else all_flags()
        unknown |= {flag for flag in FLAG.findall(paragraph) if not fnmatch.filter(known, flag)}
    programs = "|".join(commands._COMMANDS)
    for line in "".join(CODE.findall(text)).replace("\\\n", " ").splitlines():
        if match := re.search(rf"(?:megamm ({programs})|(pretrain_vlm|pretrain_draft)(?:\.py)?) ([^#]*)", line):
            unknown |= set(FLAG.findall(match[3])) - flags_of(match[1] or match[2])
    return unknown


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", CODE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_exists(page):
    assert not unknown_flags(page.read_text())


@pytest.mark.parametrize("page", PAGES + GENERATED, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert not broken_links(page)


def test_the_written_pages_are_short_with_long_lines_counted_as_wrapped():
    lines = [line for page in PAGES for line in page.read_text().splitlines()]
    assert sum(max(1, math.ceil(len(line) / 120)) for line in lines) < MOST_LINES


def test_the_generated_pages_are_those_of_the_code():
    assert {page.name: page.read_text() for page in GENERATED} == reference.pages(), "run make reference"


def test_the_reference_has_every_flag_of_every_program():
    def listed(text):
        return set(FLAG.findall("".join(re.findall(r"^\| `--.*? \| ", text, re.MULTILINE))))

    def of(program):
        return flags_of(program) - {"-h", "--help", "--help-all", "--version", "--no-bf16"}

    training = listed((reference.FOLDER / "flags.md").read_text()) | {"--config"}
    assert of("pretrain_vlm") | of("pretrain_draft") == training
    sections = re.split(r"^## megamm (\S+)$", (reference.FOLDER / "commands.md").read_text(), flags=re.MULTILINE)
    for name, text in zip(sections[1::2], sections[2::2], strict=True):
        assert listed(text) <= of(name) <= listed(text) | (training if "flags.md" in text else set()), name
    assert set(sections[1::2]) == set(commands._COMMANDS)


def test_the_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("*.py"), *(ROOT / "megamm").rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    folders = (ROOT, ROOT / "megamm", ROOT / "megamm/compat")
    assert names and not [name for name in names if not any((folder / name).exists() for folder in folders)]


def test_the_architecture_leads_from_a_row_to_the_loss_through_at_most_15_files_and_none_twice():
    section = (ROOT / "docs/architecture.md").read_text().split("## From a row to the loss")[1].split("\n## ")[0]
    steps = re.findall(r"^\d+\. (.*(?:\n +.*)*)", section, re.MULTILINE)
    names = [name for step in steps for name in re.findall(r"`([\w/]+(?:\.py|/))`", step)]
    assert 0 < len(steps) == len(names) == len(set(names)) <= 15
    assert all((ROOT / "megamm" / name).is_file() or (ROOT / name).is_file() for name in names)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in PAGES[2:] if f"](docs/{page.name})" not in readme]


def test_wrong_flags_and_links_are_noticed(tmp_path):
    text = "`--lr`, `--lora-*`, `--lora-size`, `--swiglu`\n\n```bash\nmegamm export --load a \\\n  --top-k 2\n```\n"
    assert unknown_flags(text) == {"--lora-size", "--swiglu", "--top-k"}
    page = tmp_path / "page.md"
    page.write_text("# A `b`: c\n[1](#a-b-c) [2](page.md#d) [3](gone.md)\n```\n# d\n```\n")
    assert broken_links(page) == ["page.md#d", "gone.md"]
