"""Every relative link in the README and the manual resolves to an existing file and heading."""

import re

import pytest

from tests.support.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_without_code_blocks(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def get_anchors(page):
    """Return the heading anchors of `page`, as GitHub generates them."""
    headings = re.findall(r"^#+ (.+)", read_without_code_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_links(page):
    for target in re.findall(r"\]\(([^)\s:]+)\)", read_without_code_blocks(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in iter_links(page)
        if not path.exists() or (anchor and anchor not in get_anchors(path))
    ]
    assert not broken


def test_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in iter_links(ROOT / "README.md")}
