"""`--workers` and `--scheduler`: the commands' `workers`."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator

from rwrl_data.support.errors import require
from rwrl_data.support.workers import Workers

_CONNECTING_SECONDS = 10


def add_workers(parser: argparse.ArgumentParser, default: int | None = None) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--workers", type=int, default=default, metavar="N", help="processes")
    either.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="use the workers of a Dask scheduler: tcp://HOST:8786",
    )


@contextlib.contextmanager
def connected(arguments: argparse.Namespace) -> Iterator[Workers]:
    if (address := getattr(arguments, "scheduler", None)) is None:
        yield getattr(arguments, "workers", None)
        return
    distributed = require("distributed", "dask", "--scheduler")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # It would repeat each error.
    try:
        client = distributed.Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, "
            "and give the address that it prints."
        ) from None
    with client:
        if not client.nthreads():
            print(f"rwrl-data: waiting for workers to join {address}.", file=sys.stderr)
        yield client.get_executor()
