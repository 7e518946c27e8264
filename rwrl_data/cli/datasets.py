"""The commands that read a dataset."""

import argparse
import contextlib
import json
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rwrl_data.cli import options
from rwrl_data.cli.options import command
from rwrl_data.cli.workers import add_workers
from rwrl_data.core.statistics import statistics
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.datasets.opening import has_files_by_leaf
from rwrl_data.datasets.saving import WRITTEN_FORMATS, write
from rwrl_data.files.frames.pictures import JPEG, PNG
from rwrl_data.files.frames.raw import RAW
from rwrl_data.files.locations import Location
from rwrl_data.formats.rates import steps_per_second
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.writer import Target
from rwrl_data.store.kernel import IN_USE, compiled
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted, printable
from rwrl_data.support.nests import Nest
from rwrl_data.support.workers import checked_workers
from rwrl_data.workflows.showing import show_stored
from rwrl_data.workflows.summary import summarize
from rwrl_data.workflows.timing import time_dataset
from rwrl_data.workflows.validation import find_faults

_TASKS_SHOWN = 10


def _encoded_reader(arguments: argparse.Namespace, path: str | None = None) -> Reader:
    """For a command that needs few pixels or none."""
    if arguments.cache is None:
        arguments.images = arguments.images or "encoded"
    return reader_of(options.dataset(arguments, path))


def _inspect_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    options.add_json(parser)


@command(_inspect_arguments)
def inspect(arguments: argparse.Namespace) -> None:
    """Show a dataset's format, episodes, splits, tasks, cameras, spec, returns and warnings."""
    summary = summarize(_encoded_reader(arguments), checked_workers(arguments.workers))
    if arguments.json:
        options.print_json(summary.as_json())
        return
    endings = ", ".join(f"{n:,} {ending}" for ending, n in summary.ending_counts.items() if n)
    lines = {
        "format": summary.format,
        "shards": f"{summary.shards:,} ({summary.bytes / 1e6:,.2f} MB)",
        "episodes": f"{len(summary.lengths):,}" + (f" ({endings})" if endings else ""),
        "cut": summary.boundaries,
        "transitions": f"{summary.transitions:,}",
        "lengths": _spread(summary.lengths),
        "returns": _spread(summary.returns),
    }
    if summary.splits:
        splits = (x if n is None else f"{x} ({n:,})" for x, n in summary.splits.items())
        lines["splits"] = ", ".join(splits)
    if summary.metadata:
        text = json.dumps(summary.as_json()["metadata"])
        lines["metadata"] = text if len(text) <= 300 else f"{text[:300]}… (whole with --json)"
    cameras = (
        f"{name}: {x.codec}, {x.stored_bytes / 1e6:,.2f} MB stored, "
        f"{x.decoded_bytes / 1e6:,.2f} MB decoded"
        for name, x in summary.cameras.items()
    )
    tasks = [f"{x} ({counted(n, 'episode')})" for x, n in summary.tasks.counts.most_common()]
    if (more := len(tasks) - _TASKS_SHOWN) > 0:
        tasks[_TASKS_SHOWN:] = [f"and {'over ' * bool(summary.tasks.others)}{more:,} more (--json)"]
    repeated = {"task": tasks, "camera": cameras, "warning": summary.warnings}
    for name, value in [*lines.items(), *((k, x) for k in repeated for x in repeated[k])]:
        print(f"{name:<13}{printable(value)}")
    spec = nests.unflatten((leaf.path, leaf.describe()) for leaf in summary.layout.leaves)
    print("spec", *_tree(spec, "  "), sep="\n")


def _spread(values: Array) -> str:
    return ", ".join(f"{name} {value:,.7g}" for name, value in statistics(values).items()) or "none"


def _tree(nest: Nest, indent: str) -> Iterator[str]:
    for key, child in nest.items():
        label = indent + (key if key.isprintable() else repr(key))
        if isinstance(child, dict):
            yield label
            yield from _tree(child, indent + "  ")
        else:
            yield f"{label:<28} {child}"


def _validate_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_path(parser)
    add_workers(parser)


@command(_validate_arguments)
def validate(arguments: argparse.Namespace) -> int:
    """Report every fault and warning of a dataset with its place. Exit with 1 if there is any."""
    faults = 0

    def show(fault: str) -> None:
        nonlocal faults
        faults += 1
        print(fault)

    workers = checked_workers(arguments.workers)
    episodes = find_faults(arguments.path, options.read_options(arguments), show, workers)
    found = counted(faults, "fault") if faults else "No faults"
    print(f"{found}; {counted(episodes, 'episode')} read.")
    return int(faults > 0)


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("others", nargs="*", metavar="PATH", help="more datasets, to compare")
    parser.add_argument(
        "--output", metavar="FILE", type=Path, default="report.html", help="default: %(default)s"
    )


@command(_report_arguments)
def report(arguments: argparse.Namespace) -> None:
    """Write one HTML page of a dataset's odd episodes, returns, distributions and trajectories.

    Given several datasets, it compares them.
    """
    from rwrl_data.workflows.report.page import write_report

    paths = [arguments.path, *arguments.others]
    workers = checked_workers(arguments.workers)
    write_report({x: _encoded_reader(arguments, x) for x in paths}, arguments.output, workers)
    print(arguments.output.expanduser().resolve())


def _show_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("--episode", type=int, default=0, help="counted from 0; default: 0")
    parser.add_argument("--output", metavar="FILE", help=".mp4 or .gif; default: episode_N.mp4")
    parser.add_argument("--fps", type=float, help="default: the dataset's, or 20")


@command(_show_arguments)
def show(arguments: argparse.Namespace) -> None:
    """Write a video of an episode: its cameras, its instruction, and a cursor on its actions."""
    reader, number = _encoded_reader(arguments), arguments.episode
    if not -(count := len(reader.numbers)) <= number < count:
        raise ValueError(f"There is no episode {number}, only {count:,}, counted from 0.")
    [episode] = reader.episodes_at(np.array([number % count]))
    fps = steps_per_second(reader.metadata) if arguments.fps is None else arguments.fps
    print(show_stored(episode, arguments.output or f"episode_{number % count}.mp4", fps))


def _convert_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_path(parser, metavar="SRC", format_flag="--from")
    options.add_handling(parser)
    parser.add_argument("destination", metavar="DST", help="a folder, or an .hdf5 file")
    parser.add_argument(
        "--format", choices=WRITTEN_FORMATS, help="of DST; default: d4rl for .hdf5, else shards"
    )
    parser.add_argument("--num-shards", type=int, help="default: one for each 16 MiB")
    parser.add_argument("--compress", action="store_true", help="gzip the shards")
    parser.add_argument("--fps", type=float, help="steps a second, for LeRobot")
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset at DST")


@command(_convert_arguments)
def convert(arguments: argparse.Namespace) -> None:
    """Convert any dataset to RWRL shards, D4RL's HDF5, Minari, RLDS or LeRobot."""
    if arguments.format == "lerobot":  # Its writer decodes a few frames at a time.
        dataset = Dataset(_encoded_reader(arguments))
    else:
        dataset = options.dataset(arguments)
    location = Location.of(arguments.destination)
    settings = arguments.overwrite, arguments.num_shards, arguments.compress, arguments.fps
    target = Target(location, *settings, workers=checked_workers(arguments.workers))
    for path, codec in reader_of(dataset).layout.encoded.items():
        if codec not in (JPEG, PNG, RAW) and arguments.format != "lerobot":
            options.print_warning(
                f"{nests.path_name(path)!r} is {codec} video. It is written frame by frame, which "
                "may take a hundred times the space. For a small copy, pass --images jpeg --cache "
                "FOLDER, and perhaps --image-size."
            )
    lost = write(dataset, target, arguments.format)
    for loss in (*reader_of(dataset).losses, *lost):
        print(f"Note: {printable(loss)}")
    print(f"Wrote {arguments.destination}")


def _bench_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("--batch-size", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=2, help="for each way; default: 2")
    parser.add_argument("--no-tensorflow", action="store_true", help="time the NumPy path alone")
    options.add_json(parser)


@command(_bench_arguments)
def bench(arguments: argparse.Namespace) -> None:
    """Measure how fast this machine reads a dataset."""
    timings = time_dataset(
        options.dataset(arguments),
        batch_size=arguments.batch_size,
        seconds=arguments.seconds,
        tensorflow=not arguments.no_tensorflow,
    )
    if arguments.json:
        options.print_json([{**timing._asdict(), "kernel": bool(compiled)} for timing in timings])
        return
    print(f"The NumPy path runs on the {IN_USE}.")
    for way, wait, rate in timings:
        print(f"{way:<22}{rate:>13,.0f} transitions/s, the first after {wait:.2f} s", flush=True)


def _serve_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("--port", type=int, help="default: a free one")
    parser.add_argument("--table", default="priority_table", help="default: %(default)s")
    parser.add_argument("--priority-exponent", type=float, help="sample by priority, not uniformly")
    parser.add_argument("--capacity", type=int, help="default: the dataset and a million more")
    parser.add_argument("--batch-size", type=int, help="stream shuffled batches; no actors' writes")
    parser.add_argument("--seed", type=int, default=0, help="for the batches' order")
    parser.add_argument("--n-step", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--gamma", type=float, default=0.99, help="default: %(default)s")
    parser.add_argument("--flat", action="store_true", help="observations as one vector")
    parser.add_argument(
        "--extras", nargs="+", metavar="NAME", default=(), help="such as next_action"
    )


@command(_serve_arguments)
def serve(arguments: argparse.Namespace) -> None:
    """Serve a dataset from a Reverb table, until a signal stops it.

    Reverb listens on every interface, without authentication.
    """
    names = "port table priority_exponent capacity batch_size seed n_step gamma flat keys extras"
    chosen = {name: getattr(arguments, name) for name in names.split()}
    if not has_files_by_leaf(arguments.path, options.read_options(arguments)):
        arguments.keys = None  # The graph picks them from shards itself, without a copy.
    dataset = options.dataset(arguments)
    from rwrl_data.pipelines.reverb import server as reverb

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    with contextlib.suppress(KeyboardInterrupt), reverb.serve(dataset, **chosen) as server:
        print(f"Serving the table {server.table!r} at {server.address}", flush=True)
        server.wait()
    print("Stopped.")
