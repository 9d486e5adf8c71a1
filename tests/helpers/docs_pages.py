"""The README and the pages of docs/, as Markdown tokens."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").glob("*.md"))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    """The language, first line number and text of each fenced block."""
    return [(token.info, token.map[0] + 2, token.content) for token in tokens(page) if token.type == "fence"]


def spans(page, *kinds):
    """The tokens of these kinds in running text and tables."""
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]
