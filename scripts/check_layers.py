"""Fails on an import that points to a higher layer, or that closes a circle.

`LAYERS` lists the crates, and each crate's top-level modules, from the bottom up. Names in braces
are peers, which may not import each other. Below the top level no order is prescribed, but the
children of a module may not import each other in a circle. A child may use what its parent's file
defines.
"""

import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

CRATES = "core < formats < catalog < storage < engine < sql < {keelstore, sim}"
LAYERS = {
    "catalog": "version < model < records < interface < rules < {sqlite, postgres}",
    "storage": "files < segment < cache < context < open < checkpoint < gc",
    "engine": "runtime < wal < apply < history < read < commit < table"
    " < {source, replication, mirror, sink, cluster, maintenance} < {api, local}",
    "sql": "common < parser < postgres_semantics < {exec, logs} < client < planner"
    " < {ddl, dml, system, pg_catalog} < session",
    "keelstore": "platform < {auth, connectors} < serving < {pg, http, flight, cluster} < server"
    " < cli",
}
# The children of these modules may form circles, because their subject is recursive.
RECURSIVE = {
    # A query holds expressions, and an expression holds queries.
    "sql::planner::bind",
    # An array or a JSON value is cast by casting its elements.
    "sql::postgres_semantics::functions",
    # The simulated world reports each call to its oracle, which inspects that world.
    "sim",
    "sim::oracle",
}

Module = tuple[str, ...]

NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
USE = re.compile(r"\buse ([^;]+);")
DEFINITION = re.compile(
    r"^(?:\S.* )?(?:fn|struct|enum|trait|type|const|static) (\w+)", re.MULTILINE
)
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Import:
    file: Path
    source: Module
    target: Module


def ranks(order: str) -> dict[str, int]:
    layers = (re.findall(r"\w+", layer) for layer in order.split("<"))
    return {name: rank for rank, names in enumerate(layers) for name in names}


def flatten(tree: str) -> Iterator[Module]:
    """Turns `a::{b, c::d}` into the paths `a::b` and `a::c::d`."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"\bas \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                yield prefixes[-1] + tuple(name for name in path if name != "self")
            if token == "}":
                prefixes.pop()
            path = ()
        elif not token.startswith("as "):
            path += (token,)


class Crate:
    def __init__(self, folder: Path) -> None:
        self.files: dict[Module, Path] = {}
        for file in sorted((folder / "src").rglob("*.rs")):
            module = file.relative_to(folder / "src").with_suffix("").parts
            if module[-1] != "tests":
                self.files[() if module in [("lib",), ("main",)] else module] = file
        self.code = {
            module: INLINE_TESTS.sub("", NOT_CODE.sub("", file.read_text("utf-8")))
            for module, file in self.files.items()
        }
        self.paths = {module: list(self.paths_in(module)) for module in self.files}

    def paths_in(self, module: Module) -> Iterator[Module]:
        """The paths within this crate that a module names, from the crate's root."""
        code = self.code[module]
        used = [path for tree in USE.findall(code) for path in flatten(tree)]
        inline = [tuple(path.split("::")) for path in INLINE_PATH.findall(USE.sub("", code))]
        for path in used + inline:
            if path[0] == "crate":
                yield path[1:]
            elif path[0] == "super":
                ups = path.count("super")
                yield module[: len(module) - ups] + path[ups:]
            elif module + path[:1] in self.files:
                yield module + path

    def owner(self, path: Module) -> Module:
        """The module that defines what a path names. It follows `use` statements to get there."""
        length = max(n for n in range(len(path) + 1) if path[:n] in self.files)
        module, rest = path[:length], path[length:]
        if not module and rest:
            # An exported macro is named from the root, wherever it is defined.
            macro = f"macro_rules! {rest[0]} "
            module = next((own for own, code in self.code.items() if macro in code), module)
        if rest and rest[0] not in DEFINITION.findall(self.code[module]):
            for other in self.paths[module]:
                if other[-1] == rest[0] and other not in self.files and other[:-1] != module:
                    return self.owner(other)
        return module

    def imports(self) -> Iterator[Import]:
        for module, paths in self.paths.items():
            for path in paths:
                yield Import(self.files[module], module, self.owner(path))


def check_crate(name: str, folder: Path, order: str | None, recursive: set[str]) -> Iterator[str]:
    crate, rank = Crate(folder), ranks(order or "")
    if order:
        for module in sorted({module[0] for module in crate.files if module} ^ rank.keys()):
            yield f"{name}: the module {module} and the list of layers disagree"
    siblings: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for each in crate.imports():
        pairs = zip(each.source, each.target, strict=False)
        depth = next((depth for depth, (a, b) in enumerate(pairs) if a != b), None)
        if depth is None:
            if order and each.source and not each.target:
                yield f"{each.file}: imports from the crate's root, which is above every layer"
            continue
        source, target = each.source[depth], each.target[depth]
        siblings[each.source[:depth]][source].add(target)
        if depth == 0 and {source, target} <= rank.keys() and rank[target] >= rank[source]:
            yield f"{each.file}: {source} imports {'::'.join(each.target)}, which is not below it"
    for parent, graph in siblings.items():
        place = "::".join((name, *parent))
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            if place not in recursive:
                yield f"{place}: a circle: {' imports '.join(reversed(error.args[1]))}"


def check(crates: Path, order: str, layers: dict[str, str], recursive: set[str]) -> list[str]:
    rank, problems = ranks(order), set()
    for manifest in sorted(crates.glob("*/Cargo.toml")):
        name = manifest.parent.name.removeprefix("keelstore-")
        for dependency in tomllib.loads(manifest.read_text("utf-8")).get("dependencies", {}):
            other = dependency.removeprefix("keelstore-")
            if other in rank and rank[other] >= rank[name]:
                problems.add(f"{manifest}: {name} depends on {other}, which is not below it")
        problems.update(check_crate(name, manifest.parent, layers.get(name), recursive))
    return sorted(problems)


if __name__ == "__main__":
    found = check(Path(__file__).parent.parent / "crates", CRATES, LAYERS, RECURSIVE)
    sys.exit("\n".join(found) or None)
