"""Time decoders with random weights, check their logits against PyTorch's in float32, and judge the targets.

    python -m benchmarks.language --json language.json       everything
    python -m benchmarks.language --runners ours --profile   vkinfer alone, with the time of each kernel

Needs the `benchmarks` extra. Peers: onnxruntime-ep-webgpu, and a CUDA build of torch. All runners are loaded at once,
which takes about 30 GB on the device. The exit status is 1 if vkinfer failed or was wrong anywhere.
"""

import argparse
import sys
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.__main__ import expand
from benchmarks.language.architectures import ARCHITECTURES, POSITIONS
from benchmarks.language.report import Results, markdown
from benchmarks.language.runners import GROUPS
from benchmarks.language.suite import Settings, run_suite
from benchmarks.language.timing import SETTLING, Task
from benchmarks.process import CallFailed
from benchmarks.suite import describe_machine


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.language", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=["gpt2", "llama-1b"], choices=ARCHITECTURES)
    add("--runners", nargs="+", default=["all"], help=f"of: {', '.join([*GROUPS, *GROUPS['all']])}")
    add("--contexts", type=int, nargs="+", default=[128, 2048], help="tokens in the cache (default: %(default)s)")
    add("--steps", type=int, default=48, help="timed around each context (default: %(default)s)")
    add("--prefill", type=int, default=512, help="tokens in the prompt that is timed (default: %(default)s)")
    add("--seconds", type=float, default=0.3, help="least time spent on each median (default: %(default)s)")
    add("--profile", action="store_true", help="print the time of each of vkinfer's kernels")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each measurement")
    add("--cache", type=Path, default=user_cache_path("vkinfer-benchmarks"), help="for models and logs: %(default)s")
    add("--timeout", type=float, default=15, help="seconds for one measurement (default: %(default)s)")
    add("--prepare-timeout", type=float, default=80, help="seconds to load and warm up (default: %(default)s)")
    return parser


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    tasks = [Task(args.prefill), *(Task(context, args.steps) for context in args.contexts)]
    if args.steps < 1 or not all(2 <= task.prompt_length < POSITIONS - SETTLING - args.steps for task in tasks):
        parser.error(f"a context must hold a prompt, {SETTLING} steps and --steps more, within {POSITIONS} tokens")
    try:
        runners = expand(args.runners, GROUPS)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results = Results(describe_machine(), [task.name for task in tasks])
    cache = args.cache.resolve()
    settings = Settings(cache, tasks, args.seconds, args.timeout, args.prepare_timeout, args.profile, args.json)
    try:
        run_suite(list(dict.fromkeys(args.models)), runners, settings, results)
    except CallFailed as error:
        sys.exit(f"There is no reference to check logits against: {error}")
    print(markdown(results), flush=True)
    ours = [by_runner.get(name) for by_runner in results.cells.values() for name in runners if name in GROUPS["ours"]]
    return int(any(not cells or any(cell.status != "ok" for cell in cells.values()) for cells in ours))


if __name__ == "__main__":
    sys.exit(main())
