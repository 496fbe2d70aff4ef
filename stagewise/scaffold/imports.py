"""Rewriting a user's imports for the running release, by looking up where each name is defined."""

import ast
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath

from stagewise import HOMES
from stagewise.core.console import UserError, listed
from stagewise.core.project import stock_tasks
from stagewise.pipeline.pins import library_files

RENAMED = {
    "Record": "TrainState",
    "Sweep": "LRFinder",
    "borrowed_generators": "fork_rng",
    "holder": "target_folder",
    "spare": "refuse_overwrite",
    "together": "transaction",
}
TASK_SPEC_ONLY = {"sections", "headline", "presets", "path_parameters", "data_link", "check_data"}
UNRELATED = "stagewise.api", "stagewise.cli", "stagewise.scaffold."  # to what a stage imports
PUBLIC_IMPORTS = re.compile(
    r"(?m)^(from stagewise import [\w, ]{,50})\nfrom stagewise import (\w+)$"
)

Edit = tuple[ast.stmt | ast.expr, list[str]]  # a piece of code, and the lines to put in its place


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@cache
def definitions(source: str) -> dict[str, ast.stmt]:
    """Find the functions, classes and constants at the top level of a module."""
    found: dict[str, ast.stmt] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.parse(source).body:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    found[name] = node
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                    for target, value in zip(names, values, strict=False):
                        found[ast.unparse(target)] = ast.Assign([target], value, lineno=0)
                case ast.AnnAssign(target=target) | ast.Assign(targets=[target, *_]):
                    for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                        found[ast.unparse(part)] = node
    return found


def members(node: ast.ClassDef) -> dict[str, ast.stmt]:
    return definitions("\n".join(map(ast.unparse, node.body)))


def find_home(module: str, name: str, old_source: str) -> tuple[str, str] | None:
    """Find the module and the name that the library now has for this, if that is beyond doubt."""
    task = next((part for part in module.split(".")[1:3] if part in stock_tasks()), None)
    homes = [home for home in _homes(name) if home.startswith(f"stagewise.tasks.{task}.")]
    old = definitions(old_source).get(name)
    if not homes:
        name = RENAMED.get(name, name)
        homes = [home for home in _homes(name) if not home.startswith("stagewise.tasks.")]
    if HOMES.get(name) in homes:
        return HOMES[name], name
    homes = [home for home in homes if _is_alike(old, definitions(_library()[home])[name])]
    namesakes = [home for home in homes if home.split(".")[-1] == module.split(".")[-1]]
    homes = namesakes or homes
    return (homes[0], name) if len(homes) == 1 else None


class ImportRewriter:
    """Rewrites one file. `old` has the old modules' source, and `scripts` the new scripts'."""

    def __init__(
        self, path: str, text: str, old: Mapping[str, str], scripts: Mapping[str, str]
    ) -> None:
        self.path, self.text, self.old = path, text, old
        self.current = {**_library(), **scripts}
        try:
            self.nodes = list(ast.walk(ast.parse(text.encode(errors="replace").decode())))
        except SyntaxError as error:
            raise UserError(f"{path}:{error.lineno}: {error.msg}; mend it first") from None
        self.problems: list[str] = []

    def rewritten(self) -> str:
        edits = [edit for node in self.nodes for edit in self._edits(node)]
        if self.problems:
            raise UserError("\n".join(self.problems))
        text = self.text
        for node, lines in sorted(edits, key=lambda edit: self._span(edit[0]), reverse=True):
            start, end = self._span(node)
            before = text[:start].rpartition("\n")[2]
            if before.strip():
                new = "; ".join(lines)
            else:  # an import in parentheses may hold comments, and holds no other `#`
                inside = text[start:end].split("\n")
                comments = [line[line.index("#") :] for line in inside if "#" in line]
                new = f"\n{before}".join([*comments, *lines])
            text = text[:start] + new + text[end:]
        while edits and PUBLIC_IMPORTS.search(text):
            text = PUBLIC_IMPORTS.sub(r"\1, \2", text)
        return text

    def _edits(self, node: ast.AST) -> Iterator[Edit]:
        match node:
            case ast.ImportFrom():
                yield from self._from_import(node)
            case ast.Import():
                yield from self._plain_import(node)
            case ast.Call(args=[ast.Constant(value=str(module)), *_]):
                if module in self.old and module not in self.current:
                    self._give_up(node, f"{module}, which is named in a string")

    def _from_import(self, node: ast.ImportFrom) -> Iterator[Edit]:
        package = PurePosixPath(self.path).parent.parts
        above = package[: len(package) + 1 - node.level] if node.level else ()
        module = ".".join([*above, *filter(None, [node.module])])
        by_module: dict[str, list[str]] = defaultdict(list)
        is_changed = False
        for alias in node.names:
            local, home, name = alias.asname or alias.name, module, alias.name
            if f"{module}.{name}" in self.old:
                moved = yield from self._module_uses(node, f"{module}.{name}", local)
                home, _, name = moved.rpartition(".")
            elif module in self.old:
                home, name = self._resolve(node, module, name)
                home = "stagewise" if home != module and HOMES.get(name) == home else home
            is_changed |= (home, name) != (module, alias.name)
            by_module[home].append(name if name == local else f"{name} as {local}")
        if is_changed:
            yield (
                node,
                [f"from {home} import {', '.join(names)}" for home, names in by_module.items()],
            )

    def _plain_import(self, node: ast.Import) -> Iterator[Edit]:
        lines, is_changed = [], False
        for alias in node.names:
            moved = alias.name
            if alias.name in self.old:
                local = alias.asname or alias.name
                moved = yield from self._module_uses(node, alias.name, local)
            is_changed |= moved != alias.name
            lines.append(f"import {moved} as {alias.asname}" if alias.asname else f"import {moved}")
        if is_changed:
            yield node, lines

    def _module_uses(self, node: ast.stmt, module: str, local: str) -> Generator[Edit, None, str]:
        """Rewrite each `local.name`, and return the one module that now has all those names."""
        attributes = (use for use in self.nodes if isinstance(use, ast.Attribute))
        uses = [use for use in attributes if ast.unparse(use.value) == local]
        homes = set()
        for use in uses:
            if isinstance(use.ctx, ast.Store):
                self._give_up(use, f"{module}.{use.attr}, which this line replaces")
            home, name = self._resolve(use, module, use.attr)
            homes.add(home)
            yield use, [f"{home if local == module else local}.{name}"]
        if len(homes) == 1:
            return homes.pop()
        if homes or module not in self.current:
            self._give_up(node, f"the module {module}")
        return module

    def _resolve(self, node: ast.stmt | ast.expr, module: str, name: str) -> tuple[str, str]:
        source = self.current.get(module)
        if source is not None and (name == "*" or name in definitions(source)):
            return module, name
        if name == "Description" and self._describes_a_stock_task():
            name = "TaskSpec"
        origin = self._origin(module, name)
        if home := find_home(origin, name, self.old[origin]):
            return home
        guesses = listed(_homes(RENAMED.get(name, name)))
        self._give_up(node, f"{module}.{name}" + (f" (look at {guesses})" if guesses else ""))
        return module, name

    def _origin(self, module: str, name: str) -> str:
        """Find the old module that defined a name which `module` may only have imported."""
        imports = re.findall(r"from (\S+) import (\([^)]*|.*)", self.old[module])
        for origin, names in imports:
            if origin in self.old and name in re.findall(r"\w+", names):
                return str(origin)
        return module

    def _describes_a_stock_task(self) -> bool:
        return any(
            isinstance(node, ast.keyword) and node.arg in TASK_SPEC_ONLY for node in self.nodes
        )

    def _give_up(self, node: ast.stmt | ast.expr, what: str) -> None:
        self.problems.append(
            f"{self.path}:{node.lineno}: the library has no sure match for {what}; import what "
            "you need by its name in stagewise, or copy it into a module of your own"
        )

    def _span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        """Find the node's characters in the text. The parser counts columns in bytes."""
        lines = self.text.split("\n")

        def offset(line: int, column: int) -> int:
            before = lines[line - 1].encode(errors="replace")[:column].decode()
            return sum(len(earlier) + 1 for earlier in lines[: line - 1]) + len(before)

        end = offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return offset(node.lineno, node.col_offset), end


@cache
def _library() -> dict[str, str]:
    files = library_files().items()
    return {module_name(path): data.decode() for path, data in files if path.endswith(".py")}


def _homes(name: str) -> list[str]:
    return [
        module
        for module, source in _library().items()
        if name in source and not module.startswith(UNRELATED) and name in definitions(source)
    ]


def _is_alike(old: ast.stmt | None, new: ast.stmt) -> bool:
    """Tell a definition that has moved from another one of its name. Constants often share one."""
    match old, new:
        case None, ast.FunctionDef() | ast.ClassDef():
            return True
        case ast.FunctionDef() as before, ast.FunctionDef() as after:
            (old_names, old_types), (names, types) = _required(before), _required(after)
            return old_names == names or old_types == types
        case ast.ClassDef() as before, ast.ClassDef() as after:
            old_members, kept = members(before), members(after)
            if "__init__" in old_members and "__init__" in kept:
                return _is_alike(old_members["__init__"], kept["__init__"])
            shared = old_members.keys() & kept.keys()
            return 2 * len(shared) >= max(len(old_members), len(kept))
        case (
            ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value),
            ast.Assign(value=other) | ast.AnnAssign(value=ast.expr() as other),
        ):
            return ast.dump(value) == ast.dump(other)
    return False


def _required(function: ast.FunctionDef) -> tuple[list[str], list[str]]:
    """List the names and the types of the arguments that a call must give."""
    arguments = function.args.posonlyargs + function.args.args
    required = arguments[: len(arguments) - len(function.args.defaults)]
    types = [ast.unparse(argument.annotation or argument) for argument in required]
    return [argument.arg for argument in required], types
