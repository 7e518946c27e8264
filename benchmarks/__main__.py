"""Runs the benchmarks, each in a process of its own."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SECTIONS = ("loaders", "loading", "buffers", "tokens", "environments", "learners", "scale")
INTERPRETERS = {"learners": ".venv-acme/bin/python"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=f"of: {', '.join(SECTIONS)}")
    parser.add_argument("--data", type=Path, help="keep the generated datasets in this folder")
    parser.add_argument("--here", action="store_true", help="run in this process, for a profiler")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.data or Path(scratch)
        for section in arguments.sections:
            if arguments.here:
                importlib.import_module(f"benchmarks.{section}").run(root)
                continue
            print(
                f"\n| {section} | Measured | Baseline | Ratio | Target |\n{'|---' * 5}|", flush=True
            )
            python = INTERPRETERS.get(section, sys.executable)
            command = [python, "-m", "benchmarks", section, "--here", "--data", str(root)]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
