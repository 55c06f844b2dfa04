"""The manual's examples run, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import warpsmith as ws
from support import api_page, job_tables, manual_values
from support.ranks import run_ranks
from warpsmith import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_RANKS = {"distributed": 2}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, folder):
    """In a process of their own, since some change it."""
    os.chdir(folder)
    names = {"torch": torch, "nn": torch.nn, "ws": ws, "AutoModelForCausalLM": AutoModelForCausalLM}
    values = getattr(manual_values, page.stem.lower().replace("-", "_"))()
    for number, block in enumerate(blocks(page, "python"), 1):
        names |= next(values)
        exec(compile(block, f"example {number} of {page.name}", "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_ranks(run_examples, _RANKS.get(page.stem, 1), page=page, folder=tmp_path)


def test_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    words = [[Path(word).name for word in shlex.split(line, comments=True)] for line in lines if line[-1:] != "\\"]
    commands = [line[line.index("warpsmith") + 1 :] for line in words if "warpsmith" in line[:-1]]
    assert len(commands) > 10
    for command in commands:
        assert cli._parser().parse_args(command).run


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in _anchors(target), (page.name, path, anchor)
        assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_reference_is_current():
    assert api_page.PAGE.read_text() == api_page.fresh_page(), "run PYTHONPATH=tests python -m support.api_page"


def test_the_tables_of_jobs_show_the_recorded_figures():
    for page, text in job_tables.fresh_pages():
        assert page.read_text() == text, "run PYTHONPATH=tests python -m support.job_tables"
