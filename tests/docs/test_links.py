import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from helpers.docs_pages import PAGES, ROOT, spans, tokens


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{count}" if (count := found[:at].count(name)) else name for at, name in enumerate(found)}


def links(page):
    """The file and anchor of each relative link and picture."""
    addresses = (urlsplit(span.attrs.get("href") or span.attrs["src"]) for span in spans(page, "link_open", "image"))
    return [
        (((ROOT / page).parent / unquote(each.path) if each.path else ROOT / page).resolve(), unquote(each.fragment))
        for each in addresses
        if not each.scheme
    ]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {file for file, _ in links("README.md")}


def test_the_tests_that_their_page_names_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "tests/README.md").read_text())
    sources = {file: path.read_text() for file, _ in named if (path := ROOT / "tests" / file).exists()}
    assert named and not [(file, test) for file, test in named if f"def {test}(" not in sources.get(file, "")]
