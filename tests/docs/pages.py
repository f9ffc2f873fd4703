"""The pages of the manual, and their blocks of code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def blocks_outside_the_tutorial(language):
    """Each block with its page. The tutorial's blocks are one program, which has a test of its own."""
    return [(page, block) for page in PAGES if page != TUTORIAL for block in blocks(page, language)]
