"""`pip install ARGUMENTS` for the Python that runs this, done by uv, which is several times faster.

uv does not read pip's settings, so it is handed those that say where packages come from. Where it cannot follow them,
or fails, or HYBRIDRL_INSTALLER=pip is set, pip does the work.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints.txt"
# pip's setting, uv's variable, and what that puts between entries.
SETTINGS = [
    ("index-url", "UV_DEFAULT_INDEX", " "),
    ("extra-index-url", "UV_INDEX", " "),
    ("find-links", "UV_FIND_LINKS", ","),
    ("trusted-host", "UV_INSECURE_HOST", " "),
]
# Without bytecode, each of a run's processes would compile torch for itself under PYTHONDONTWRITEBYTECODE.
AS_PIP_DOES = {"UV_SYSTEM_CERTS": "1", "UV_INDEX_STRATEGY": "unsafe-best-match", "UV_COMPILE_BYTECODE": "1"}
OF_PIP_ALONE = {"no-index", "proxy", "client-cert", "require-hashes", "only-binary", "no-binary"}


def pip_settings() -> dict[str, str]:
    lines = subprocess.check_output([*PIP, "config", "list"], text=True).splitlines()
    found = {name: ast.literal_eval(value) for name, _, value in (line.partition("=") for line in lines) if value}
    return {
        name.removeprefix(section): value
        for section in ("global.", "install.", ":env:.")  # Later ones win, as in pip.
        for name, value in found.items()
        if name.startswith(section)
    }


def uv_environment(settings: dict[str, str]) -> dict[str, str]:
    """The user's own settings of uv win."""
    variables = {variable: joint.join(settings[name].split()) for name, variable, joint in SETTINGS if name in settings}
    variables |= {"SSL_CERT_FILE": settings["cert"]} if "cert" in settings else {}
    return {**AS_PIP_DOES, **variables, **os.environ}


def main(arguments: list[str]) -> int:
    settings, only_uv = pip_settings(), "--excludes" in arguments
    if only_uv or not (OF_PIP_ALONE & settings.keys() or os.environ.get("HYBRIDRL_INSTALLER") == "pip"):
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
        failed = subprocess.call([*PIP, "install", "--quiet", "--constraint", CONSTRAINTS, "uv"])
        failed = failed or subprocess.call([*uv, *arguments], env=uv_environment(settings))
        if only_uv or not failed:
            return failed
        print("uv failed. Trying pip.", file=sys.stderr)
    return subprocess.call([*PIP, "install", "--quiet", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
