"""Convert any dataset to RWRL shards, or to D4RL's HDF5."""

import argparse

from rwrl_data.cli import options
from rwrl_data.workflows.conversion import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, metavar="SRC")
    parser.add_argument("destination", metavar="DST", help="a folder for shards, or an .hdf5 file")
    parser.add_argument("--num-shards", type=int, help="default: one for each 16 MiB")
    parser.add_argument("--compress", action="store_true", help="gzip the shards")
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset at DST")


def run(arguments: argparse.Namespace) -> None:
    chosen = {name: getattr(arguments, name) for name in ("num_shards", "compress", "overwrite")}
    for loss in convert(options.dataset(arguments), arguments.destination, **chosen):
        print(f"Note: {loss}")
    print(f"Wrote {arguments.destination}")
