"""Markdown tables of what the tests recorded."""

import json


def _listed(counts):
    each = [f"`{name}`" + (f" x{count}" if count > 1 else "") for name, count in counts.items()]
    return ", ".join(each) or "none"


def holdings_cells(name, holdings):
    titles = ("Other threads", "Children", "Descriptors", "Writable shared mappings")
    return {"Env": name, **dict(zip(titles, map(_listed, holdings)))}


def with_earlier(tables, path):
    """Each part runs in its own virtual environment, and hands its rows on to the next."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    titles = {**earlier, **tables}
    tables = {title: {**earlier.get(title, {}), **tables.get(title, {})} for title in titles}
    path.write_text(json.dumps(tables))
    return tables


def markdown(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
