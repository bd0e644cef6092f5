"""Parses the command line and runs a subcommand."""

import argparse
import atexit
import errno
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from vkinfer import __version__
from vkinfer.cli.exec import split
from vkinfer.core.errors import Error
from vkinfer.core.text import printable

# Each is the module vkinfer.cli.<name>, with `add_arguments(parser)` and `run(args) -> int`.
SUBCOMMANDS = {
    "exec": "run a program, and its child processes, with onnxruntime's sessions on Vulkan",
    "devices": "show each Vulkan device, its memory and limits, and check that it computes",
    "run": "run a model on arrays or images, and summarise its outputs",
    "chat": "talk with a language model",
    "generate": "stream the text with which a language model answers or continues a prompt",
    "transcribe": "write down the speech in a recording with Whisper, as text, subtitles or JSON",
    "serve": "serve a model for chat, embeddings or transcripts over HTTP, with the API of OpenAI",
    "check": "say whether a model runs on this device, and which nodes the host takes care of",
    "bench": "time a model with and without transfers, and measure float16's error",
    "profile": "time each kernel of a model, as a table and a trace",
    "tune": "find and remember the fastest kernels for a model on this device",
    "calibrate": "time the kernels on this device, so that later sessions choose better among them",
    "report": "write a file about this device, its checks and its speed, to send to the developers",
}

_INTERRUPTED = 130
_READER_GONE = (errno.EPIPE, errno.EINVAL)
"""What a write gives once a pipe's reader, such as `head`, has gone. The second is Windows'."""


class _Subcommand(argparse.ArgumentParser):
    """A subcommand's parser, which allows options between positional arguments. argparse's subparsers do not."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Try ordinary parsing first, because intermixed parsing loses a `--` that precedes all positional arguments.
        parsed, rest = super().parse_known_args(args, namespace)
        # Older Pythons make both passes of intermixed parsing through this method.
        if not rest or self._is_parsing:
            return parsed, rest
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def build_parser(names: Iterable[str] = SUBCOMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vkinfer", description="Run ONNX models on any GPU with a Vulkan driver.")
    parser.add_argument("--version", action="version", version=f"vkinfer {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_Subcommand)
    for name in names:
        summary = SUBCOMMANDS[name]
        module = importlib.import_module(f"vkinfer.cli.{name}")
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(subcommand=module)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    # Importing the other subcommands would delay this one's start.
    if words[:1] != ["exec"]:
        return build_parser(words[:1] if words and words[0] in SUBCOMMANDS else SUBCOMMANDS).parse_args(words)
    own, arguments = split(words[1:])
    return build_parser(["exec"]).parse_args(["exec", *own], argparse.Namespace(arguments=arguments))


def _run(words: list[str]) -> int:
    try:
        args = _parse(words)
        return int(args.subcommand.run(args))
    finally:
        sys.stdout.flush()


def _takes_output() -> bool:
    """Tell whether standard output still works, in which case an error was that of some other file."""
    try:
        os.write(sys.stdout.fileno(), b"\n")
    except OSError as error:
        return isinstance(error, io.UnsupportedOperation)
    return True


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # Python would otherwise spend a tenth of a second on collecting garbage as it exits.
    if sys.stdout is None:  # It is closed, or this is Windows' pythonw.
        sys.stdout = io.StringIO()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except Error as error:
        print("vkinfer:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if error.errno not in (*_READER_GONE, errno.ENOSPC) or _takes_output():
            raise
        if error.errno not in _READER_GONE:
            print(f"vkinfer: cannot write the output: {error.strerror}", file=sys.stderr)
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
