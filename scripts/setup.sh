# Sourced by the other scripts: `use_venv EXTRAS` makes .venv if need be, installs into it, and activates it.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "HybridRL needs Python 3.11 or later. Install one, or name it in PYTHON." >&2
    return 1
}

use_venv() {
    local extras=${1:-} venv=$ROOT/.venv python wanted stamp
    if [ ! -x "$venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    wanted=$(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum)
    stamp=$venv/installed-${extras:-core}
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing HybridRL into $venv. The first time, this takes a few minutes." >&2
        "$venv/bin/pip" install --quiet --constraint "$ROOT/constraints.txt" --editable "$ROOT${extras:+[$extras]}"
        echo "$wanted" >"$stamp"
    fi
    activate "$venv"
}

# vLLM and SGLang each pin a torch of their own, so each gets an environment. Further arguments go to the installer.
use_engine_venv() {
    local engine=$1 venv=$ROOT/.venv-$1 python wanted
    shift
    wanted=$( (cat "$ROOT/pyproject.toml" && echo "$@") | cksum)
    if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing $engine and HybridRL into $venv. The first time, this downloads several GB." >&2
        python=$(find_python)
        [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
        "$venv/bin/pip" install --quiet uv # It is several times faster than pip with this many packages.
        UV_SYSTEM_CERTS=1 "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" \
            --editable "${ROOT}[$engine,test]" "$@"
        echo "$wanted" >"$venv/installed"
    fi
    activate "$venv"
}

activate() {
    export VIRTUAL_ENV=$1 PATH=$1/bin:$PATH HF_HUB_DISABLE_TELEMETRY=${HF_HUB_DISABLE_TELEMETRY:-1}
}
