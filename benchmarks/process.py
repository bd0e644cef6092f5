"""A child process that runs functions on request, so that a crash or a hang costs one result and no more."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
REASON_LENGTH = 300
EXIT_SECONDS = 10


class CallFailed(Exception):
    """The function raised, or its process died or ran out of time."""


class Child:
    """Starts on the first call, and afresh after a failed one. Whatever the libraries print goes to `log`."""

    def __init__(self, log: Path, environment: Mapping[str, str]) -> None:
        self._log = log
        self._environment = dict(environment)
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")
        self._process: Any = None

    def call(self, function: Callable[..., T], *arguments: object, timeout: float) -> T:
        if self._process is None:
            self._start()
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(timeout):
                self.close()
                raise CallFailed(f"no result in {timeout:g} s")
            reason, result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode
            self.close()
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise CallFailed(f"crashed with exit code {code}: {last_words}"[:REASON_LENGTH]) from None
        if reason is not None:
            self.close()  # a GPU error can leave the process's device unusable
            raise CallFailed(reason)
        value: T = result
        return value

    def finish(self) -> None:
        """Let the process exit by itself, which is when libraries and drivers write their caches."""
        if self._process is not None:
            self._pipe.close()
            self._process.join(EXIT_SECONDS)
        self.close()

    def close(self) -> None:
        """Kill rather than ask: some of the peers crash or hang while they shut down."""
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log, self._environment))
        self._process.start()
        theirs.close()


def _serve(pipe: Any, log: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    reply: tuple[str | None, Any]
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            reply = (None, function(*arguments))
        except Exception as error:  # noqa: BLE001 (the parent reports it)
            traceback.print_exc()
            reply = (" ".join(f"{type(error).__name__}: {error}".split())[:REASON_LENGTH], None)
        sys.stdout.flush()
        pipe.send(reply)
