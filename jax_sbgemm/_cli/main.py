"""The `sbgemm` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_sbgemm import __version__
from jax_sbgemm._cli import bench, cases, demo, doctor, suites

_LARGEST_OPTION = 1_000_000


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(_parser().parse_args(arguments))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        print(f"sbgemm: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1


def _run(options: argparse.Namespace) -> int:
    # Leaves room for torch, and for whoever else is using the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    if options.command == "demo":
        return demo.run()
    if options.command == "doctor":
        return doctor.run()
    chosen = list(options.cases)
    for suite in options.suite or ([] if chosen or options.sweep else ["standard"]):
        chosen += suites.SUITES[suite]
    moved_bytes = options.megabytes * 1_000_000 if options.megabytes else bench.default_bytes()
    chosen += suites.sweep(options.sweep, options.seed, moved_bytes)
    return bench.run(list(dict.fromkeys(chosen)), moved_bytes, options.csv)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sbgemm", description="Batched matrix products for JAX.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="check the reference examples, and race jnp.matmul")
    commands.add_parser("doctor", help="say what is installed, and run each route once")
    timing = commands.add_parser("bench", help="time products beside their peers and the floor")
    timing.add_argument("cases", nargs="*", type=_case, metavar="CASE", help=cases.SYNTAX)
    timing.add_argument(
        "--suite", action="append", choices=suites.SUITES, help="with no other case: standard"
    )
    timing.add_argument("--sweep", type=_positive, default=0, metavar="N", help="N random cases")
    timing.add_argument("--seed", type=int, default=0, help="of the sweep")
    timing.add_argument(
        "--megabytes", type=_positive, help="moved by a call: 768 on a GPU, 24 elsewhere"
    )
    timing.add_argument("--csv", type=_writable, metavar="FILE", help="write the results here too")
    return parser


def _case(text: str) -> cases.Case:
    try:
        return cases.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= _LARGEST_OPTION:
        raise argparse.ArgumentTypeError(
            f"expected a whole number above 0, and {_LARGEST_OPTION:,} at most, got {text!r}"
        )
    return int(text)


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path
