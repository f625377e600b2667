"""The generated reference, the README's examples and the links between pages."""

import re
import shlex

import pytest

from capacity_agent.cli import exit_codes
from scripts import generate_reference
from tests.support.processes import REPO, run_cli

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def test_reference_is_current():
    page = generate_reference.REFERENCE_PATH.read_text()
    assert page == generate_reference.render_reference(), "make generate"
    codes = {value for name, value in vars(exit_codes).items() if isinstance(value, int) and name[0].isupper()}
    assert set(map(int, re.findall(r"^\| (\d+) \|", page, re.MULTILINE))) == codes


def test_readme_examples_match_output():
    (session,) = re.findall(r"```console\n(.*?)```", (REPO / "README.md").read_text(), re.DOTALL)
    examples = re.findall(r"\$ capacity-agent (.*?)\n(.*?)\.\.\.\n", session, re.DOTALL)
    assert len(examples) == 2
    for command, expected_prefix in examples:
        assert run_cli(*shlex.split(command), cwd=REPO).stdout.startswith(expected_prefix)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
