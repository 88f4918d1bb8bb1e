"""Runs a script as a cell of a Jupyter kernel.

python scripts/benchmarks/in_kernel.py SCRIPT [ARGUMENT ...]
"""

import sys
from pathlib import Path

from jupyter_client.manager import run_kernel

if __name__ == "__main__":
    cell = f"import sys; sys.argv = {sys.argv[1:]!r}\n{Path(sys.argv[1]).read_text()}"
    with run_kernel() as kernel:
        sys.exit(kernel.execute_interactive(cell)["content"]["status"] != "ok")
