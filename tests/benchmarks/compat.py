"""Time `nnplug compat` on 50 plugin projects, from the start of its process to the end."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nnplug.cli.scaffold import TEMPLATES, create_project

PLUGINS, ROUNDS = 50, 5

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for index in range(PLUGINS):
            template = list(TEMPLATES)[index % len(TEMPLATES)]
            create_project(f"Acme{index}", Path(folder, str(index)), template)
        seconds = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            command = [sys.executable, "-m", "nnplug", "compat", folder, "--json"]
            judged = json.loads(subprocess.check_output(command))["plugins"]
            seconds.append(time.perf_counter() - start)
    print(f"{len(judged)} plugins: median {statistics.median(seconds):.2f} s of {ROUNDS} runs")
