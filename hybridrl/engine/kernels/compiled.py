"""Kernels in C. A file is compiled for this processor on first use, and the result is cached."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from hybridrl.runtime.files import commit

_HEADER = Path(__file__).with_name("vectors.h")
_FLAGS = "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"
DTYPES = {torch.float32: [], torch.bfloat16: ["-DBFLOAT16"]}
_ARGUMENTS = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}


def compiled(source: Path, dtype: torch.dtype, **signatures: str) -> ctypes.CDLL:
    """It may include `vectors.h`. Built by GCC, it runs on PyTorch's own threads. Raises OSError without a compiler.

    A function's signature has a letter for each argument: a pointer, an integer or a double.
    """
    if dtype not in DTYPES:
        raise OSError(f"there is none for {dtype}")
    built = _load(source, dtype)
    for name, letters in signatures.items():
        getattr(built, name).argtypes = [_ARGUMENTS[letter] for letter in letters]
    return built


def cache_folder() -> Path:
    """For what can be made again. Raises RuntimeError where there is no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hybridrl").absolute()


def _load(source: Path, dtype: torch.dtype) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *DTYPES[dtype]]
    # Machines that share a home folder may have different processors.
    identity = repr((command, source.read_bytes(), _HEADER.read_bytes(), sorted(torch.cpu.get_capabilities().items())))
    name = f"{source.stem}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    try:
        folder = cache_folder()
        with suppress(OSError):  # It is not there yet, or is damaged.
            return ctypes.CDLL(str(folder / name))
        folder.mkdir(parents=True, exist_ok=True)
        scratch, kept = tempfile.TemporaryDirectory(dir=folder), folder / name
    except (OSError, RuntimeError):  # There is no home folder to write to.
        scratch, kept = tempfile.TemporaryDirectory(), None
    with scratch:
        built = Path(scratch.name, name)
        arguments = [*command, f"-I{_HEADER.parent}", str(source), "-o", str(built), "-lm"]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"{command[0]} could not compile {source.name}: {done.stderr.strip()[-300:]}")
        if kept:
            commit(built, kept)
        return ctypes.CDLL(str(kept or built))
