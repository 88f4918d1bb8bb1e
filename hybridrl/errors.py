"""Errors whose message is the whole story: entry points print them without a traceback."""

import contextlib
import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class HybridRLError(Exception):
    """A failure that the user can act on from its message alone."""


class ConfigError(HybridRLError, ValueError):
    """A setting is unknown, malformed, or at odds with another."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, or nothing if none is close."""
    close = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def install_command(extra: str) -> str:
    """The command that adds one of our extras to the running environment."""
    import importlib.metadata
    import importlib.util

    python, root = shlex.quote(sys.executable), Path(__file__).resolve().parents[1]
    pip = f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"
    if not (root / "pyproject.toml").is_file() or root.name in ("site-packages", "dist-packages"):
        # Not `hybridrl[extra]`: an installer may look that name up on an index, where it is not ours.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines = (line.partition(";") for line in importlib.metadata.requires("hybridrl") or ())
            if packages := [package.strip() for package, _, marker in lines if f'extra == "{extra}"' in marker]:
                return f"{pip} {shlex.join(packages)}"
        return f"{pip} 'CHECKOUT[{extra}]'"
    return f"{pip} -e {shlex.quote(f'{root}[{extra}]')}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise HybridRLError(f"This needs {error.name}. Run: {install_command(extra)}") from None
