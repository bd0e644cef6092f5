"""Try vkinfer on GPUs and systems that this machine lacks. What a rig needs is fetched into the tools cache."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from ci import dev, drivers
from ci.drivers import Environment
from ci.rigs import lavapipe, metal, selections, stubs, wine
from ci.rigs.jobs import Job, run_all
from ci.rigs.workloads import WORKLOADS
from shaders.builder import BuildError

_WINE, _SWIFTSHADER, _INTERPRETER = "wine", "swiftshader", "interpreter"
_TEST_RIGS = (_WINE, _SWIFTSHADER, _INTERPRETER, *lavapipe.SETTINGS)
_RIGS = (sys.executable, "-m", "ci.rigs")
_QUICK_JOB_SECONDS = 900
_MEMORY_LIMIT = ("prlimit", f"--data={8 << 30}:")
"""Some shaders make SwiftShader's compiler take all memory. That should end the tests, and not the machine."""


def _on(rig: str, vulkan: Environment) -> Environment:
    return stubs.on(stubs.GPUS[rig], vulkan) if rig in stubs.GPUS else vulkan | lavapipe.SETTINGS[rig]


def _vulkan(**settings: str) -> Environment:
    return drivers.with_vulkan(os.environ | settings, "lavapipe")


def _matching(patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """A pattern may have wildcards, and may leave out the parts from any colon on."""
    chosen = []
    for pattern in patterns:
        found = [name for name in names if fnmatch(name, pattern) or fnmatch(name, f"{pattern}:*")]
        if not found:
            raise BuildError(f"{pattern!r} matches none of {', '.join(names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _compile_job(gpu: str, words: Sequence[str], vulkan: Environment) -> Job:
    return Job(gpu, ["python", "-m", "ci.rigs.compiling", *words], _on(gpu, vulkan))


def _test_job(rig: str, words: Sequence[str], vulkan: Environment) -> Job:
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--device-tests", *words]
    if rig == _WINE:
        return Job(rig, [*_RIGS, _WINE, *pytest], dict(os.environ))
    if rig == _SWIFTSHADER:
        return Job(rig, [*_MEMORY_LIMIT, sys.executable, *pytest], drivers.with_vulkan(dict(os.environ), rig))
    if rig == _INTERPRETER:
        return Job(rig, [sys.executable, *pytest, "--interpret"], vulkan)
    return Job(rig, [sys.executable, *pytest], _on(rig, vulkan))


def _compile(arguments: argparse.Namespace) -> int:
    words = ["-v"] * arguments.verbose + _matching(arguments.model, list(WORKLOADS))
    gpus, vulkan = _matching(arguments.gpu, list(stubs.GPUS)), _vulkan(VKINFER_VALIDATE="1")
    return run_all([_compile_job(gpu, words, vulkan) for gpu in gpus], workers=1)


def _test(arguments: argparse.Namespace) -> int:
    rigs, vulkan = _matching([arguments.rig], _TEST_RIGS), _vulkan()
    defaults = {_WINE: selections.WINDOWS, _INTERPRETER: selections.MATRIX_UNITS}
    tests = {rig: arguments.tests or defaults.get(rig, selections.KERNELS) for rig in rigs}
    return run_all([_test_job(rig, words, vulkan) for rig, words in tests.items()], workers=1)


def _quick(_: argparse.Namespace) -> int:
    vulkan = _vulkan(VKINFER_VALIDATE="1")
    jobs = [
        _test_job(_WINE, selections.QUICK_WINDOWS, vulkan),
        _test_job(_INTERPRETER, selections.QUICK_MATRIX_UNITS, vulkan),
        _test_job(_SWIFTSHADER, selections.QUICK_SWIFTSHADER, vulkan),
        *(_compile_job(gpu, selections.quick_models(gpu), vulkan) for gpu in stubs.GPUS),
        Job("metal", [*_RIGS, "metal"], dict(os.environ)),
        *(
            _test_job(rig, selections.QUICK_KERNELS, vulkan)
            for rig in lavapipe.SETTINGS
            if rig not in selections.REPEATS
        ),
    ]
    return run_all(jobs, os.cpu_count() or 1, _QUICK_JOB_SECONDS)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ci.rigs", description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("compile", help="compile models for stub GPUs, and fail on an error or a spill")
    command.add_argument("--gpu", nargs="+", default=["*"], help=f"some of {', '.join(stubs.GPUS)}; default: all")
    command.add_argument("--model", nargs="+", default=["*"], help="such as vit, '*:float16' or bert:int8:32")
    command.add_argument("-v", "--verbose", action="store_true", help="list each tile apart")
    command.set_defaults(run=_compile)

    command = commands.add_parser(
        "test", help="run tests on Wine, SwiftShader, the interpreter or a variant of lavapipe"
    )
    command.add_argument("rig", help=f"a pattern for some of {', '.join(_TEST_RIGS)}")
    command.add_argument("tests", nargs=argparse.REMAINDER, help="pytest's arguments; default: what the rig affects")
    command.set_defaults(run=_test)

    command = commands.add_parser("metal", help="translate the shaders to Metal")
    command.add_argument("--output", type=Path, metavar="FOLDER", help="keep the translations")
    command.set_defaults(run=lambda arguments: not metal.translate_all(arguments.output))

    commands.add_parser("quick", help="run the part of each rig that CI runs").set_defaults(run=_quick)

    command = commands.add_parser("on", help="run any command on a stub GPU, or with one of lavapipe's settings")
    command.add_argument("rig", choices=[*stubs.GPUS, *lavapipe.SETTINGS])
    command.add_argument("command", nargs=argparse.PARSER)
    command.set_defaults(run=lambda arguments: dev.execute(arguments.command, _on(arguments.rig, _vulkan())))

    commands.add_parser(_WINE, help="run Windows' Python with the arguments that follow")
    return parser


def main() -> int:
    try:
        if sys.argv[1:2] == [_WINE]:  # argparse would take Python's options for its own.
            return wine.python(sys.argv[2:])
        arguments = _parser().parse_args()
        return int(arguments.run(arguments))
    except BuildError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
