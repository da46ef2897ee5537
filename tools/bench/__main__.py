"""Time each feature against the fastest alternative library or a lower bound, and print docs/results.md's table.

.venv/bin/python tools/bench [dsp|pipeline|captures|storage|training ...]
"""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

BENCHMARK_MODULES = ("dsp", "pipeline", "captures", "storage", "training")

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # also for the baselines; it must be set before NumPy is imported
sys.path += [str(Path(__file__).parents[2] / directory) for directory in ("tests", "tools")]

if __name__ == "__main__":
    print("| Benchmark | Input sizes | Small | Medium | Large | Baseline |\n|---|---|---|---|---|---|")
    for module_name in sys.argv[1:] or BENCHMARK_MODULES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            import_module(module_name).run_benchmarks(Path(temporary_directory))
