"""The generated reference is current and complete, and the manual's links resolve."""

import ast
import re

import pytest

from support import ROOT
from write_range import RANGE_PATH, format_range_page
from write_reference import REFERENCE_PATH, collect_count_descriptions, format_reference

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("models/*/*.md")),
]


def list_literal_count_keys(tree):
    """Yield the keys that are written as `counts["key"] += ...` or `counts.update(key=...)`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Subscript):
            if ast.unparse(node.target.value).endswith("counts") and isinstance(node.target.slice, ast.Constant):
                yield node.target.slice.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("counts.update"):
            yield from (keyword.arg for keyword in node.keywords)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_reference_is_current():
    assert REFERENCE_PATH.read_text() == format_reference(), "run `make docs`"


def test_range_page_is_current():
    assert RANGE_PATH.read_text() == format_range_page(), "run `make docs`"


def test_reference_describes_every_literal_count_key():
    modules = (ROOT / "daemon/dronewatch").rglob("*.py")
    used_keys = {key for path in modules for key in list_literal_count_keys(ast.parse(path.read_text()))}
    described_keys = {key for descriptions in collect_count_descriptions().values() for key in descriptions}
    assert {"samples_lost", "retunes", "delivered"} <= used_keys
    assert used_keys - described_keys == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        assert not anchor or anchor in list_anchors(target_path), f"{target}#{anchor}"
