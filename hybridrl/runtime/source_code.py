"""Which source code a user's file or function consists of, to record it or to hold it fixed."""

import ast
import contextlib
import hashlib
import inspect
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

Sources = Mapping[Path, bytes]


def read_sources(path: str | None) -> Sources:
    """The file, and the modules beside it that it imports."""
    if not path or not (first := Path(path).expanduser()).is_file():
        return {}
    return _with_imports(first, first.read_bytes())


def sources_of(entry: Any) -> list[bytes]:
    """A function or a class, with what it uses of its own module and of the modules beside that."""
    try:
        own = textwrap.dedent(inspect.getsource(entry))
        file = Path(inspect.getfile(entry))
        statements, names = _parse(file.read_bytes()).body, _names(_parse(own.encode()))
    except (OSError, TypeError, SyntaxError):  # It was typed at a prompt, or is part of a longer statement.
        return [repr(getattr(entry, "__qualname__", type(entry).__qualname__)).encode()]
    used: list[ast.stmt] = []
    while found := [each for each in statements if each not in used and _defined(each) & names]:
        used += found
        names.update(*map(_names, found))
    return list(_with_imports(file, "\n".join([own, *map(ast.unparse, used)]).encode()).values())


def code_digest(sources: Iterable[bytes]) -> str | None:
    """Comments and layout do not count."""
    texts = list(map(_normalised, sources))
    return hashlib.sha256(repr(texts).encode()).hexdigest() if texts else None


class FixedLoader(SourceFileLoader):
    """It loads a file as it was, whatever has been written to it since."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)


def fix_imports(sources: Sources) -> Callable[[], None]:
    """Make this process import these files from `sources`. What it returns undoes that, and forgets those modules."""

    found: set[str] = set()

    class Finder:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path, target)
            if spec and spec.origin and (file := Path(spec.origin).resolve()) in sources:
                spec.loader = FixedLoader(name, spec.origin, sources[file])
                found.add(name)
            return spec

    def undo() -> None:
        sys.meta_path.remove(Finder)
        for name in filter(sys.modules.__contains__, found):
            del sys.modules[name]

    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)
    return undo


def imported_names(source: bytes) -> Iterator[tuple[int, list[str]]]:
    """For each name that is imported, even in a function: its count of leading dots, and its dotted parts."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # Whoever imports it will report that.
        for node in ast.walk(_parse(source)):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                yield (
                    getattr(node, "level", 0),
                    f"{getattr(node, 'module', '') or ''}.{alias.name}".lstrip(".").split("."),
                )


def _with_imports(first: Path, source: bytes) -> Sources:
    files, sources = [first], {first.resolve(): source}
    for file in files:
        for level, parts in imported_names(sources[file.resolve()]):
            for found in _modules(file.absolute().parents[level - 1] if level else first.parent, parts):
                if found.resolve() not in sources:
                    files.append(found)
                    sources[found.resolve()] = found.read_bytes()
    return sources


def _modules(folder: Path, parts: list[str]) -> Iterator[Path]:
    for count in range(len(parts)) if parts[0] != "hybridrl" else ():
        place = folder.joinpath(*parts[: count + 1])
        yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return set().union(*map(_names, statement.targets))
    return _names(statement.target) if isinstance(statement, ast.AnnAssign | ast.AugAssign) else set()


def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _normalised(source: bytes) -> str:
    try:
        return ast.unparse(_parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return source.decode(errors="replace")


def as_defined(function: Any) -> list[str]:
    """What `sources_of` cannot see: the text of a notebook's function, and the plain values of a closure."""
    function = getattr(function, "func", function)
    values = [
        *(getattr(function, "__defaults__", None) or ()),
        *(getattr(function, "__kwdefaults__", None) or {}).values(),
    ]
    text = ""
    with contextlib.suppress(OSError, TypeError, ValueError):
        values += inspect.getclosurevars(function).nonlocals.values()
        text = _normalised(textwrap.dedent(inspect.getsource(function)).encode())
    return [text, *(repr(value) for value in values if isinstance(value, int | float | str))]
