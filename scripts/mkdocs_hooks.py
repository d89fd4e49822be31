"""Lets the same pages work in the repository and in the site.

Pages link to files outside docs/, such as the README or an example. Each of those becomes a page.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, InclusionLevel
from reference import GENERATED, ROOT, expand

DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def site_path(file: Path) -> str:
    if file.is_relative_to(DOCS):
        return str(file.relative_to(DOCS))
    path = str(file.relative_to(ROOT))
    return path if file.suffix == ".md" else f"source/{path}.md"


def on_files(files: Any, config: Any) -> None:
    sources = set()
    for page in (*ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        text = page.read_text()
        if page.parent == ROOT:
            files.append(File.generated(config, page.name, content=text))
        links = LINK.findall(GENERATED.sub("", text))
        sources |= {(page.parent / link).resolve() for link in links}
    for file in sorted(sources):
        if file.suffix != ".md" and not file.is_relative_to(DOCS):
            listing = f"# {file.relative_to(ROOT)}\n\n````{file.suffix[1:]}\n{file.read_text()}````"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, site_path(file), content=listing, inclusion=hidden))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    here = Path(page.file.src_uri)
    if here.parts[0] == "source":
        return markdown
    folder = ROOT if (ROOT / here).exists() else DOCS / here.parent

    def relink(link: re.Match[str]) -> str:
        return os.path.relpath(site_path((folder / link[0]).resolve()), here.parent)

    # What is generated may hold C that looks like a link, so it comes second.
    lines = [
        line if GENERATED.match(line) else LINK.sub(relink, line) for line in markdown.split("\n")
    ]
    return expand("\n".join(lines), folder)
