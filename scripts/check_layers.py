"""Checks that the C sources depend on each other in one direction only.

A module is x.c together with x.h and x_private.h. It depends on the modules whose headers it
includes, and on those whose functions it names, so a header that declares several files' functions
hides nothing.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath

# Each folder, and the folders just below it. It may use those, and all that they may use.
LAYERS = {
    "include": [],
    "ipc": ["include"],
    "runtime/os": ["ipc"],
    "runtime/protocol": ["runtime/os"],
    "runtime/supervisor": ["runtime/protocol"],
    "runtime/worker/guard": ["runtime/protocol"],
    "runtime/worker": ["runtime/worker/guard"],
    "runtime/cuda": ["runtime/protocol"],
    "runtime/monitor": ["runtime/cuda"],
    "envs": ["include"],
    "runtime/native": ["envs", "runtime/supervisor", "runtime/worker"],
    "runtime/learner/transport": ["runtime/monitor"],
    "runtime/learner/batch": ["runtime/learner/transport"],
    "runtime/learner/recovery": ["runtime/learner/batch"],
    "runtime/learner/state": ["runtime/learner/recovery"],
    "runtime/learner": ["runtime/learner/state", "envs"],
    "net/wire": ["runtime/protocol"],
    "net/gateway": ["net/wire"],
    "net/server": ["net/wire", "runtime/learner"],
    "python/bridge/acceleration": ["python/bridge"],
    "python/bridge/worker": ["python/bridge/acceleration"],
    "python/bridge": ["runtime/learner", "runtime/supervisor", "runtime/worker"],
}
BINDING = "python/bridge"

INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
# clang-format puts a function's opening brace, and no other, at the start of a line.
DEFINITION = re.compile(r"^([A-Za-z_][^;{}=#]*?)(\w+)\([^;{}()]*\)\n\{", re.MULTILINE)
NAME = re.compile(r"(?<![\w.])(?<!->)\w+")

Graph = dict[str, set[str]]


def folder_of(file: str) -> str:
    return str(PurePosixPath(file).parent)


def layer_of(file: str) -> str:
    return "include" if file.startswith("include/") else folder_of(file)


def module_of(file: str) -> str:
    return file[:-2].removesuffix("_private")


def usable_from(layer: str) -> set[str]:
    return {layer}.union(*map(usable_from, LAYERS[layer]))


def includes(root: Path, file: str, text: str) -> Iterator[str]:
    for name in INCLUDE.findall(text):
        beside = f"{folder_of(file)}/{name}"
        yield beside if (root / beside).exists() else name


def calls(texts: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Pairs of a source file and another whose function it names."""
    code = {f: COMMENT_OR_LITERAL.sub("", text) for f, text in texts.items() if f.endswith(".c")}
    defined = {file: DEFINITION.findall(text) for file, text in code.items()}
    homes = {
        name: file
        for file, functions in defined.items()
        for prefix, name in functions
        if "static" not in prefix.split()
    }
    for file, text in code.items():
        foreign = set(NAME.findall(text)) - {name for _, name in defined[file]}
        for name in foreign & homes.keys():
            yield file, homes[name]


def cycles(graph: Graph) -> Iterator[list[str]]:
    while True:
        try:
            TopologicalSorter({node: sorted(graph[node]) for node in sorted(graph)}).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            yield cycle
            graph[cycle[0]].remove(cycle[1])


def problems(root: Path) -> Iterator[str]:
    tops = sorted({layer.split("/")[0] for layer in LAYERS})
    paths = [path for top in tops for path in sorted((root / top).rglob("*.[ch]"))]
    texts = {str(p.relative_to(root)): p.read_text() for p in paths if "_lib" not in p.parts}
    included = {(file, used) for file in texts for used in includes(root, file, texts[file])}
    for layer in sorted(set(map(layer_of, texts)) - LAYERS.keys()):
        yield f"{layer} has no place in LAYERS"
    modules: Graph = defaultdict(set)
    for file, used in sorted(included.union(calls(texts))):
        layer = layer_of(file)
        if layer in LAYERS and layer_of(used) not in usable_from(layer):
            yield f"{file} uses {used}, which is not below it"
        is_foreign_header = (file, used) in included and not used.startswith(BINDING)
        if layer.startswith(BINDING) and is_foreign_header and not used.endswith("/embed.h"):
            yield f"{file} includes {used}, which is not an embed.h"
        if module_of(file) != module_of(used):
            modules[module_of(file)].add(module_of(used))
    for cycle in cycles(modules):
        yield "a cycle: " + " -> ".join(cycle)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)
