"""Convert any dataset to RWRL shards, D4RL's HDF5, Minari or RLDS."""

import argparse

from rwrl_data.cli import options
from rwrl_data.datasets.dataset import reader_of
from rwrl_data.datasets.saving import WRITTEN_FORMATS, write
from rwrl_data.files.locations import Location
from rwrl_data.formats.writer import Target
from rwrl_data.support.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_path(parser, metavar="SRC", format_flag="--from")
    options.add_handling(parser)
    parser.add_argument("destination", metavar="DST", help="a folder, or an .hdf5 file")
    parser.add_argument(
        "--format", choices=WRITTEN_FORMATS, help="of DST; default: d4rl for .hdf5, else shards"
    )
    parser.add_argument("--num-shards", type=int, help="default: one for each 16 MiB")
    parser.add_argument("--compress", action="store_true", help="gzip the shards")
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset at DST")


def run(arguments: argparse.Namespace) -> None:
    dataset, location = options.dataset(arguments), Location.of(arguments.destination)
    target = Target(location, arguments.overwrite, arguments.num_shards, arguments.compress)
    lost = write(dataset, target, arguments.format)
    for loss in (*reader_of(dataset).losses, *lost):
        print(f"Note: {printable(loss)}")
    print(f"Wrote {arguments.destination}")
