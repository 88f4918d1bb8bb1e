"""Collecting garbage less often shortens the imports of SGLang's processes, which alone have this variable."""

import gc
import os

if os.environ.get("SGLANG_USE_CPU_ENGINE"):
    gc.set_threshold(200_000, 20, 100)
