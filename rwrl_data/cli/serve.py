"""Serve a dataset from a Reverb table, until a signal stops it.

Reverb listens on every interface, without authentication.
"""

import argparse
import contextlib
import signal

from rwrl_data.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--keys", nargs="+", metavar="KEY", help="observation leaves to keep")
    parser.add_argument(
        "--extras", nargs="+", metavar="NAME", default=(), help="such as next_action"
    )


def run(arguments: argparse.Namespace) -> None:
    names = "port table priority_exponent capacity batch_size seed n_step gamma flat keys extras"
    chosen = {name: getattr(arguments, name) for name in names.split()}
    dataset = options.dataset(arguments)
    from rwrl_data.pipelines.reverb.server import serve

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    with contextlib.suppress(KeyboardInterrupt), serve(dataset, **chosen) as server:
        print(f"Serving the table {server.table!r} at {server.address}", flush=True)
        server.wait()
    print("Stopped.")
