"""The manual's links lead somewhere, and it leaves out no setting, command or public name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import sparkdl_sync as sds
from sparkdl_sync.config.schema import RunConfig, flatten

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def prose_of(page):
    """Give a page without its blocks of code, in which a comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def relative_links_in(page):
    """List the targets of a page's links and images, except those on the web."""
    text = re.sub(r"`[^`]*`", "", prose_of(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'(?:src|href)="([^"]+)"', text)
    return [target for target in targets if "://" not in target]


def anchors_of(page):
    """List the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def missing_from(page_name, names):
    """List the names with which no piece of code on a page begins."""
    pieces = re.findall(r"`([^`]+)`", prose_of(DOCS / page_name))
    documented = {re.split(r"[ (]", piece)[0] for piece in pieces}
    return [name for name in names if name not in documented]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links_in(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links_in(README)}
    assert [page.name for page in DOCS.glob("*.md") if page not in linked] == []


def test_every_setting_is_documented():
    assert missing_from("settings.md", flatten(RunConfig().model_dump())) == []


def test_every_public_name_is_documented():
    assert missing_from("python.md", sds.__all__) == []


def test_the_examples_of_extending_are_lines_of_code_that_is_tested():
    files = [ROOT / "sparkdl_sync/columns/mask.py", *(ROOT / "tests/recipes/ratings").glob("recipe.*")]
    real = {line for file in files for line in file.read_text().splitlines()}
    examples = re.findall(r"```(?:python|yaml)\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    assert examples
    assert [line for line in "".join(examples).splitlines() if line not in real and line.strip() != "..."] == []


def test_every_command_is_documented():
    usage = subprocess.check_output([sys.executable, "-m", "sparkdl_sync", "--help"], cwd=ROOT, text=True)
    commands = re.findall(r"^ {4}([a-z][\w-]*)", usage, flags=re.MULTILINE)
    assert "train" in commands
    assert missing_from("commands.md", commands) == []
