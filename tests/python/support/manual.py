"""The manual's pages."""

import runpy

from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def expanded(name):
    """A page of the reference, with its generated parts filled in."""
    page = ROOT / "docs/reference" / name
    return runpy.run_path(str(ROOT / "scripts/reference.py"))["expand"](
        page.read_text(), page.parent
    )
