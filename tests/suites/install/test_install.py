"""Installing as a stranger would. It reads the package index, and takes the git URL's files from the last commit."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.runs import overrides

ROOT = Path(__file__).parents[3]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
SGLANG_KERNELS = ROOT / "tests/suites/sglang/excludes.txt"


@pytest.fixture(scope="session")
def uv():
    installer = runpy.run_path(str(ROOT / "scripts/install.py"))
    env = installer["uv_environment"](installer["pip_settings"]()) | {"UV_COMPILE_BYTECODE": "0"}

    def uv(*arguments, text=None):
        command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
        return subprocess.run(command, input=text, env=env, cwd=ROOT, text=True, capture_output=True)

    return uv


def tracked(*paths):
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *paths]
    return [name for name in subprocess.check_output(command, cwd=ROOT, text=True).split() if (ROOT / name).exists()]


@pytest.fixture(scope="session")
def wheel(uv, tmp_path_factory):
    """Built from the source archive of a clean copy, so that no earlier build can supply a file."""
    folder = tmp_path_factory.mktemp("source")
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    built = uv("build", folder)
    assert built.returncode == 0, built.stderr
    return next((folder / "dist").glob("*.whl"))


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == set(tracked("hybridrl"))


@pytest.mark.parametrize(("source", "launcher"), [("git", "inline"), ("wheel", "ray")])
def test_it_trains_in_a_clean_environment(source, launcher, uv, wheel, tiny, tmp_path):
    venv = tmp_path.parent / "venv"  # In one place, and with the bytecode apart, the second start is far quicker.
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", venv], check=True)
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}@{head()}"
    installed = uv("pip", "install", "--python", venv / "bin/python", "--constraint", "constraints.txt", package)
    assert installed.returncode == 0, installed.stderr
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    env |= {"HF_HUB_OFFLINE": "1", "PYTHONPYCACHEPREFIX": str(tmp_path.parent / "bytecode")}

    def start(program, *arguments):
        command = [venv / "bin" / program, *arguments]
        return subprocess.run(command, env=env, cwd=tmp_path, text=True, capture_output=True)

    command = ["hybridrl", "train"] if source == "wheel" else ["python", "-m", "hybridrl.trainer.main_ppo"]
    trained = start(*command, *overrides(tmp_path, tiny(), [f"trainer.launcher={launcher}"]))
    assert trained.returncode == 0, trained.stderr
    records = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [record["actor/grad_norm"] > 0 for record in records] == [True, True]
    assert start("hybridrl", "report", "run").returncode == 0 and (tmp_path / "report.html").exists()
    lacking = start("python", "-c", "from hybridrl.errors import import_extra; import_extra('peft', 'lora')")
    assert shlex.split(lacking.stderr.rpartition("Run: ")[2])[-3:-1] == ["--python", str(venv / "bin/python")]
    assert "'peft" in lacking.stderr.splitlines()[-1]


@pytest.mark.parametrize("stack", ["newest", "oldest"])
def test_the_check_passes_from_an_installed_wheel(stack, uv, wheel, tmp_path):
    oldest = [os.environ.get("OLDEST_PYTHON", "python3.12"), "torch==2.11.0", "transformers==5.17.0"]
    python, *pins = oldest if stack == "oldest" else [sys.executable, "--constraint=constraints.txt"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    env |= {"HF_HUB_OFFLINE": "1", "PYENV_VERSION": "3.12"}
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "venv"], env=env, check=True)
    installed = uv("pip", "install", "--python", tmp_path / "venv/bin/python", f"{wheel}[lora]", *pins)
    assert installed.returncode == 0, installed.stderr
    done = subprocess.run(
        [tmp_path / "venv/bin/hybridrl", "check"], env=env, cwd=tmp_path, text=True, capture_output=True
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "PASSED" in next(tmp_path.glob("hybridrl-check-*.md")).read_text()


def head():
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()


def resolve(uv, extras, *options, pins=()):
    arguments = ["pip", "compile", "pyproject.toml", "-", *(f"--extra={extra}" for extra in extras), *options]
    done = uv(*arguments, text="\n".join(pins))
    if lacked := "sglang" in extras and re.search(r"no version of (sgl[\w-]+)", done.stderr):
        done = uv(*arguments, "--excludes", SGLANG_KERNELS, text="\n".join(pins))
    assert done.returncode == 0, done.stderr
    if lacked:
        pytest.xfail(f"The index lacks the {lacked[1]} that SGLang pins. It resolves without {SGLANG_KERNELS.name}.")


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_the_extras_resolve_together_at_the_tested_versions(uv, python):
    together = EXTRAS.keys() - {"vllm", "sglang", "openenv", "verifiers"}
    resolve(uv, together, "--constraint=constraints.txt", f"--python-version={python}")


@pytest.mark.parametrize("extra", ["openenv", "verifiers"])
def test_each_served_environment_resolves_with_the_core(uv, extra):
    resolve(uv, [extra])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_engine_resolves(uv, engine):
    resolve(uv, [engine, "gpu", "math", "test-base"])


@pytest.mark.parametrize("file", sorted(ROOT.glob("docker/Dockerfile.*")), ids=lambda file: file.suffix[1:])
def test_each_images_pins_resolve(uv, file):
    """With PyPI's torch, where an image takes the same version from PyTorch's own index."""
    text = file.read_text()
    options = ["--constraint=constraints.txt"] * ("--constraint" in text)
    options.append(f"--python-version={'3.11' if 'py3.11' in text else '3.12'}")
    extras = re.search(r"/opt/hybridrl\[(.*?)\]", text)[1].split(",")
    resolve(uv, extras, *options, pins=re.findall(r"[\w\[\]-]+==[\d.]+", text))
