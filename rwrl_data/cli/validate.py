"""Report every fault and warning of a dataset with its place, and exit with 1 if there is any."""

import argparse

from rwrl_data.cli import options
from rwrl_data.support.errors import counted
from rwrl_data.workflows.validation import find_faults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_path(parser)


def run(arguments: argparse.Namespace) -> int:
    faults = 0

    def report(fault: str) -> None:
        nonlocal faults
        faults += 1
        print(fault)

    episodes = find_faults(arguments.path, options.read_options(arguments), report)
    found = counted(faults, "fault") if faults else "No faults"
    print(f"{found}; {counted(episodes, 'episode')} read.")
    return int(faults > 0)
