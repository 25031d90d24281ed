"""Every relative link and anchor in the README, the changelog and the docs resolves."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose_of(page):
    """Return a Markdown file's text without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """Return the anchors of a page's headings, as GitHub forms them."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.M):
        anchor = base = re.sub(r"[^\w\- ]|(?<=\])\(.*?\)", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{base}-{repeats}"
        anchors.add(anchor)
    return anchors


def relative_links_of(page):
    """Return a page's relative links, each as (the file that it names, its anchor or "")."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    parts = (target.partition("#") for target in targets if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def broken_links_of(page):
    """Return the relative links of a page whose file or anchor does not exist."""
    return [
        f"{file}#{anchor}"
        for file, anchor in relative_links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links_of(page) == []


def test_a_missing_file_and_a_missing_anchor_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# P/D and `--flags`\n\n```sh\n# comment\n```\n\n"
        "[a](#pd-and---flags) [b](page.md) [c](#comment) [`d`](other.md) [e](https://example.org)\n"
    )
    assert broken_links_of(page) == [f"{page}#comment", f"{tmp_path}/other.md#"]


def test_the_readme_links_every_page():
    linked = {file for file, _ in relative_links_of(ROOT / "README.md")}
    assert [page for page in PAGES[1:] if page.resolve() not in linked] == []
