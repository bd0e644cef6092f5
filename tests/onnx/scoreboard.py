"""Counts how many of ONNX's node tests a runtime passes, and lists the others.

python -m tests.onnx.scoreboard [vkinfer|reference|onnxruntime] [--shard 1/4] [--match resize]
"""

import argparse
import re

import onnx

from tests.onnx.node_cases import node_cases
from tests.support.models import onnxruntime_session, run_on_device
from vkinfer.onnx.reference import run_reference

RUNTIMES = {
    "vkinfer": run_on_device,
    "reference": run_reference,
    "onnxruntime": lambda model, feeds: onnxruntime_session(model).run(None, feeds),
}


def shard(text):
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return slice(index - 1, None, count)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runtime", nargs="?", default="vkinfer", choices=RUNTIMES)
    parser.add_argument("--shard", type=shard, default="1/1", metavar="I/N", help="run part I of N, counted from 1")
    parser.add_argument("--match", default="", metavar="REGEX", help="run only the tests whose names match")
    arguments = parser.parse_args(argv)

    cases = [case for name, case in node_cases().items() if re.search(arguments.match, name)][arguments.shard]
    passed = 0
    for case in cases:
        try:
            case.check(RUNTIMES[arguments.runtime])
            passed += 1
        except Exception as error:  # noqa: BLE001
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:240]}", flush=True)
    print(f"{arguments.runtime} passes {passed} of {len(cases)} node tests of onnx {onnx.__version__}")


if __name__ == "__main__":
    main()
