"""Write docs/keys.md and docs/api.md from the source. With --check, fail if either is out of date."""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybridrl.config.fields import keys_of, values_of

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- scripts/maintenance/reference_pages.py writes the rest of this page. -->\n"
COMMANDS = {
    "sft": "supervised:SFTConfig",
    "dpo": "supervised:DPOConfig",
    "rm": "supervised:RMConfig",
    "curate": "curate:CurateConfig",
    "generate": "offline:ClassicGenerationConfig",
    "eval": "offline:EvaluationConfig",
}
PACKAGES = ("trainer", "config", "algorithms", "reward", "data", "agent", "buffer", "single_controller", "workers")
PACKAGES += ("engine", "rollout", "resharding", "planner")
TABLE_HEAD = ["| key | default | meaning |", "|---|---|---|"]


def escaped(text: str) -> str:
    """A docstring marks code as Markdown does, and means all else literally."""
    parts = re.split(r"(`[^`]+`)", text)
    return "".join(part if code % 2 else re.sub(r"([*<\[]|\b_|_\b)", r"\\\1", part) for code, part in enumerate(parts))


def key_rows(schema_name: str) -> dict[str, str]:
    schema, rows = pkgutil.resolve_name(schema_name), {}
    defaults = values_of(schema()) | schema.defaults
    for name, key in keys_of(schema).items():
        choices = key.option.allowed()
        meaning = escaped(key.option.doc) + (f" One of: `{'`, `'.join(choices)}`." if choices else "")
        cells = (f"`{name}`", f"`{json.dumps(defaults[name])}`", meaning)
        rows[name] = "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    return rows


def keys_page() -> Iterator[str]:
    training, sections = key_rows("hybridrl.config:Config"), dict[str, list[str]]()
    for name, row in training.items():
        parts = name.split(".")[:-1]
        sections.setdefault(".".join(parts[: 2 if parts[0] == "actor_rollout_ref" else 1]), []).append(row)
    yield from ("## hybridrl train", "")
    for section, rows in sorted(sections.items()):
        yield from (f"### {section}", "", *TABLE_HEAD, *rows, "")
    for command, schema in COMMANDS.items():
        own = [row for name, row in key_rows(f"hybridrl.config.commands.{schema}").items() if row != training.get(name)]
        yield from (f"## hybridrl {command}", "", *TABLE_HEAD, *own, "")


def prose(docstring: str | None) -> Iterator[str]:
    """Markdown of a docstring in Google's style."""
    for paragraph in filter(None, (docstring or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if re.fullmatch(r"\w+:", title):
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?! )", textwrap.dedent(body))]
            if title == "Returns:":
                yield from (f"Returns: {escaped(' '.join(entries))}", "")
            else:
                yield from (
                    title,
                    "",
                    *(f"- {escaped(re.sub(r'^(.+?):', quoted_names, entry))}" for entry in entries),
                    "",
                )
        else:
            yield from (escaped(textwrap.dedent(paragraph)), "")


def quoted_names(match: re.Match[str]) -> str:
    return ", ".join(f"`{name}`" for name in match[1].split(", ")) + ":"


def definition(member: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(member))).body[0]


def signature(name: str, function: Any) -> str:
    """As the source spells it, so that the page does not depend on the versions of other packages."""
    node = definition(function)
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    return f"`{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}({arguments}){returns}`"


def describe_class(name: str, cls: type, exported: list[Any]) -> Iterator[str]:
    """A base that has no entry of its own is described as a part of the class."""
    own = [cls]
    for base in cls.__mro__[1:]:
        if any(base is other for other in exported) or not base.__module__.startswith("hybridrl"):
            break
        own.append(base)
    nodes = [definition(base) for base in own]
    if any(getattr(statement, "name", None) == "__init__" for statement in nodes[0].body):
        yield from (signature(name, vars(cls)["__init__"]), "")
    if len(cls.__mro__) > len(own) and cls.__mro__[len(own)].__module__.startswith("hybridrl"):
        yield from (f"A subclass of `{cls.__mro__[len(own)].__name__}`.", "")
    yield from prose(ast.get_docstring(nodes[0]))
    if hasattr(cls, "get") and hasattr(cls, "__dataclass_fields__") and keys_of(cls):
        yield from ("Its fields are [config keys](keys.md).", "")
        return
    for node in nodes[1:]:
        yield from prose((ast.get_docstring(node) or "").partition("\n\n")[2])
    statements = [(base, statement) for base, node in zip(own, nodes, strict=True) for statement in node.body]
    fields = [ast.unparse(s) for _, s in statements if isinstance(s, ast.AnnAssign | ast.Assign)]
    if fields := [f"`{field}`" for field in fields if not field.startswith("_")]:
        yield from (f"Fields: {', '.join(fields)}.", "")
    seen = set()
    for base, method in statements:
        if not isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) or method.name in seen:
            continue
        if method.name.startswith("_") and method.name != "__call__":
            continue
        seen.add(method.name)
        docstring = (
            inspect.getdoc(getattr(base, method.name)) if method.name != "__call__" else ast.get_docstring(method)
        )
        is_property = any("property" in ast.unparse(decorator) for decorator in method.decorator_list)
        head = f"`{method.name}`" if is_property else signature(method.name, getattr(base, method.name))
        yield from (f"- {head}", "") if docstring else (f"- {head}",)
        yield from (textwrap.indent(line, "  ") for line in prose(docstring))
    yield from [""] * bool(seen)


def api_page() -> Iterator[str]:
    packages = [importlib.import_module(name) for name in ("hybridrl", *(f"hybridrl.{name}" for name in PACKAGES))]
    exported = [getattr(package, name) for package in packages for name in package.__all__]
    for package in packages:
        yield from (f"## {package.__name__}", "", *prose(package.__doc__))
        for name in package.__all__:
            member = getattr(package, name)
            yield from (f"### `{name}`", "")
            if inspect.isclass(member):
                yield from describe_class(name, member, exported)
            elif inspect.isroutine(member):
                yield from (signature(name, member), "", *prose(inspect.getdoc(member)))
            elif hasattr(member, "list_available"):
                built_in = ", ".join(f"`{name}`" for name in member.list_available())
                yield from (f"A registry. Built in: {built_in or 'nothing'}.", "")
            else:
                yield from (f"`{member!r}`", "")


if __name__ == "__main__":
    for page, lines in {DOCS / "keys.md": keys_page(), DOCS / "api.md": api_page()}.items():
        text = page.read_text().partition(MARK)[0] + MARK + re.sub(r"\n{3,}", "\n\n", "\n".join(["", *lines]))
        if "--check" not in sys.argv:
            page.write_text(text)
        elif text != page.read_text():
            sys.exit(f"docs/{page.name} is out of date. Run: python scripts/maintenance/reference_pages.py")
