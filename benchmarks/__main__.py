"""Runs the benchmarks, each in a process of its own."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rwrl_data.store.kernel import IN_USE

SECTIONS = (
    "loaders",
    "pixels",
    "imitation",
    "views",
    "composed",
    "devices",
    "loading",
    "readers",
    "buffers",
    "replay",
    "studies",
    "tokens",
    "environments",
    "learners",
    "scale",
    "cache",
    "passes",
    "remote",
    "droid",
)
INTERPRETERS = {"learners": ".venv-acme/bin/python"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=f"of: {', '.join(SECTIONS)}")
    parser.add_argument("--data", type=Path, help="keep the generated datasets in this folder")
    parser.add_argument("--here", action="store_true", help="run in this process, for a profiler")
    parser.add_argument("--write", action="store_true", help="put the figures into docs/")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not arguments.here:
        print(f"rwrl_data runs on its {IN_USE}.")
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.data or Path(scratch)
        for section in arguments.sections:
            if arguments.here:
                importlib.import_module(f"benchmarks.{section}").run(root)
                continue
            python = INTERPRETERS.get(section, sys.executable)
            command = [python, "-m", "benchmarks", section, "--here", "--data", str(root)]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                sys.exit(result.stderr[-3000:])
            rows = [line for line in result.stdout.splitlines(True) if line.startswith("| ")]
            table = f"| | Measured | Baseline | Ratio | Target |\n{'|---' * 5}|\n{''.join(rows)}"
            print(f"\n{section}\n{table}", end="", flush=True)
            if arguments.write:
                importlib.import_module("benchmarks.publish").publish(section, rows)


if __name__ == "__main__":
    main()
