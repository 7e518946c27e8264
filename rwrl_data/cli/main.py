"""The entry point: it picks the command, and turns an error into one message."""

import argparse
import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

from rwrl_data.cli.datasets import bench, convert, inspect, report, serve, show, validate
from rwrl_data.cli.download import download
from rwrl_data.cli.options import with_negative_lists_attached
from rwrl_data.cli.rollouts import demo, evaluate, record
from rwrl_data.cli.workers import connected
from rwrl_data.store.kernel import IN_USE
from rwrl_data.support.errors import printable
from rwrl_data.support.version import VERSION

_COMMANDS = (
    demo,
    download,
    inspect,
    validate,
    report,
    show,
    convert,
    bench,
    record,
    evaluate,
    serve,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rwrl-data", description="Work with offline reinforcement learning datasets."
    )
    parser.add_argument("--version", action="version", version=f"rwrl-data {VERSION} ({IN_USE})")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_arguments, run in _COMMANDS:
        text = run.__doc__ or ""
        command = commands.add_parser(run.__name__, help=text.split("\n")[0], description=text)
        add_arguments(command)
        command.set_defaults(run=run)
    words = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(with_negative_lists_attached(words))
    # TensorFlow's start-up notes would bury the output. It has no other switch for the second.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    try:
        with _interrupted_by_signals(), connected(arguments) as arguments.workers:
            status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as interrupt:
        print("rwrl-data: interrupted.", file=sys.stderr)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    except Exception as error:
        if os.environ.get("RWRL_DATA_TRACEBACK"):
            raise
        print(f"rwrl-data: error: {printable(_message(error))}", file=sys.stderr)
        return 1
    return status


@contextlib.contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Pre-emption and a dropped connection act like Ctrl-C, so that partial files are removed."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        for number in (x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores the second.
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _message(error: Exception) -> str:
    origin = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = origin.filename.startswith(os.path.dirname(os.path.dirname(__file__)))
    if isinstance(error, OSError) or (
        is_ours and isinstance(error, ValueError | TypeError | ImportError)
    ):
        return str(error)
    place = f"{os.path.basename(origin.filename)}, line {origin.lineno}"
    return f"{type(error).__name__} in {place}: {error} (RWRL_DATA_TRACEBACK=1 shows more.)"
