"""sphinx-build -W docs docs/_build"""

import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

project = "HybridRL"
release = importlib.import_module("hybridrl").__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
myst_heading_anchors = 4
default_role = "literal"  # Docstrings mark code as Markdown does.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
html_title = project
html_show_copyright = False
html_theme_options = {"page_width": "1240px", "body_max_width": "none", "fixed_sidebar": False}


def keys_of_schema(name):
    from hybridrl.config.fields import keys_of, values_of

    schema = pkgutil.resolve_name(name)
    defaults = values_of(schema()) | schema.defaults
    return {name: (key, defaults[name]) for name, key in keys_of(schema).items()}


class ConfigKeys(SphinxDirective):
    """Tables of a schema's keys. Given a second schema, only of those that it lacks or sets otherwise."""

    required_arguments, optional_arguments = 1, 1

    def run(self):

        keys, *others = map(keys_of_schema, self.arguments)
        tables = {}
        for name, (key, default) in keys.items():
            if any(name in other and other[name][1] == default for other in others):
                continue
            section, _, last = ("", "", name) if others else name.rpartition(".")
            choices = key.option.allowed()
            meaning = key.option.doc + (f" One of: `{'`, `'.join(choices)}`." if choices else "")
            cells = (f"`{last}`", f"`` {json.dumps(default)} ``", meaning)
            tables.setdefault(section, []).append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines = []
        for section, rows in sorted(tables.items()):
            lines += [f"### {section}" * bool(section), "", "| key | default | meaning |", "|---|---|---|", *rows, ""]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


class PublicNames(SphinxDirective):
    """Whatever the given packages export."""

    has_content = True

    def run(self):
        lines = []
        for package in map(importlib.import_module, " ".join(self.content).split()):
            lines += [f"## {package.__name__}", "", package.__doc__, ""]
            for name in package.__all__:
                member, path = getattr(package, name), f"{package.__name__}.{name}"
                if inspect.isclass(member):
                    entry = [f".. autoclass:: {path}", "   :members:", "   :undoc-members:"]
                elif inspect.ismethod(member):  # Autodoc cannot take one for a function.
                    entry = [f".. py:function:: {path}{inspect.signature(member)}", "", f"   {member.__doc__}"]
                elif inspect.isroutine(member):
                    entry = [f".. autofunction:: {path}"]
                else:
                    entry = [f".. py:data:: {path}", "", f"   {describe(member)}"]
                lines += ["```{eval-rst}", *entry, "```", ""]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def describe(member):
    if hasattr(member, "list_available"):
        return f"A registry. Built in: {', '.join(f'`{name}`' for name in member.list_available()) or 'nothing'}."
    return f"`{member!r}`"


def as_markdown(app, what, name, member, options, lines):
    """reStructuredText wants a break after a span of code, and takes a star for emphasis."""
    parts = enumerate(re.split(r"`([^`]+)`", "\n".join(lines)))
    text = "".join(rf"\ ``{part}``\ " if odd % 2 else re.sub(r"([*|_])", r"\\\1", part) for odd, part in parts)
    lines[:] = text.split("\n")


def drop_links_to_the_checkout(app, tree):
    """A page may link to a file outside docs/. That works where the checkout is browsed; here its name remains."""
    page = Path(app.env.doc2path(app.env.docname))
    for link in list(tree.findall(lambda node: isinstance(node, nodes.Element) and "reftarget" in node)):
        target = link["reftarget"]
        if link.tagname == "download_reference" or link.get("reftype") == "myst":
            place = (page.parent / target.partition("#")[0]).resolve()
            if not place.is_relative_to(page.parent) and place.exists():
                link.replace_self(nodes.inline("", "", *link.children))


def setup(app):
    app.add_directive("config-keys", ConfigKeys)
    app.add_directive("public-names", PublicNames)
    app.connect("autodoc-process-docstring", as_markdown)
    app.connect("doctree-read", drop_links_to_the_checkout, priority=100)
