"""Fails when a page links to something that is gone, or names code that its linked files do not have."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT

WALKTHROUGH = ROOT / "docs/walkthrough.md"
COMMENT_STARTS = {".py": "#", ".cpp": "//", ".hpp": "//", ".cu": "//", ".cuh": "//"}


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def relative_links(page, text):
    """Yields the label, file and anchor of each link that stays in the repository."""
    for label, target, anchor in re.findall(r"\[([^\[\]]*)\]\(([^)#]*)#?([^)]*)\)", text):
        if "://" not in target:
            yield label, page.parent / target if target else page, anchor


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def identifiers(text):
    return set(re.findall(r"\b[A-Za-z_]\w*", text))


def names_in_backticks(text):
    return identifiers(" ".join(re.findall(r"`([^`]*)`", text)))


def names_in_code(file):
    """Comments are left out, since one may still use a name that the code has dropped."""
    return identifiers(re.sub(rf"{COMMENT_STARTS[file.suffix]}.*", "", file.read_text()))


def steps():
    sections = re.split(r"^#+ ", prose(WALKTHROUGH), flags=re.MULTILINE)
    found = [pytest.param(text, id=text.partition(".")[0]) for text in sections if text.startswith("Step ")]
    assert found, "the walkthrough has no heading that starts with 'Step'"
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for label, file, anchor in relative_links(page, prose(page)):
        assert file.exists(), f"[{label}] links to {file}"
        assert not anchor or anchor in anchors(file), f"[{label}] links to #{anchor} in {file.name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_name_that_links_to_a_source_file_is_in_that_file(page):
    for label, file, _ in relative_links(page, prose(page)):
        if file.suffix in COMMENT_STARTS:
            assert not names_in_backticks(label) - names_in_code(file), f"{label} is not in {file}"


@pytest.mark.parametrize("step", steps())
def test_every_name_in_a_step_of_the_walkthrough_is_in_a_file_that_the_step_links(step):
    files = [file for _, file, _ in relative_links(WALKTHROUGH, step) if file.suffix in COMMENT_STARTS]
    assert not names_in_backticks(step).difference(*map(names_in_code, files))


def test_the_readme_links_every_page():
    readme, *others = PAGES
    assert not set(others) - {file for _, file, _ in relative_links(readme, prose(readme))}
