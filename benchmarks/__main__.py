"""Export the models, check each runner against onnxruntime's CPU provider, and time it.

Needs torch, torchvision, transformers and onnxruntime. Peers: onnxruntime-ep-webgpu, ncnn with pnnx, and a CUDA
build of torch. Plots need matplotlib. The exit status is 1 if vkinfer failed or was wrong on any model.

A first result is timed from loading the model, with libraries imported and disk caches (torch.compile's too) as
they are. A runner's first model also pays for opening the device.
"""

import argparse
import os
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.cases import MODEL_GROUPS, TITLES, Case
from benchmarks.plot import draw
from benchmarks.report import markdown
from benchmarks.results import Results
from benchmarks.runners import RUNNER_GROUPS, RUNNERS
from benchmarks.suite import Settings, run_suite


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=["core"], help=f"of: {', '.join([*MODEL_GROUPS, *TITLES])} (default: core)")
    add(
        "--runners",
        nargs="+",
        default=["default"],
        help=f"of: {', '.join([*RUNNER_GROUPS, *RUNNERS])}. 'plain' is vkinfer without matrix units, "
        "and 'default' is all but that",
    )
    add("--batch", type=int, default=1)
    add("--seconds", type=float, default=0.3, help="time spent on each median (default: %(default)s)")
    add("--exporter", choices=["torchscript", "dynamo"], default="torchscript", help="of torch.onnx.export")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each measurement")
    add("--plot", type=Path, metavar="FILE", help="draw the results as .svg or .png")
    add("--render", type=Path, nargs="+", metavar="JSON", help="show saved results, merged, and measure nothing")
    add("--cache", type=Path, default=user_cache_path("vkinfer-benchmarks"), help="for exports and logs: %(default)s")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="processes that prepare models at once")
    add("--timeout", type=float, default=90, help="seconds for one runner on one model (default: %(default)s)")
    add("--prepare-timeout", type=float, default=300, help="seconds for one export or compile (default: %(default)s)")
    return parser


def expand(words: Iterable[str], groups: Mapping[str, list[str]]) -> list[str]:
    """Names and groups, separated by spaces or commas, as names without repeats."""
    names = [name for word in words for part in word.split(",") for name in groups.get(part, [part])]
    if unknown := [name for name in names if name not in groups["all"]]:
        raise ValueError(f"unknown name {unknown[0]!r}; choose from {', '.join([*groups, *groups['all']])}")
    return list(dict.fromkeys(names))


def read_results(paths: list[Path]) -> Results:
    results = Results.load(paths[0])
    for path in paths[1:]:
        results.update(Results.load(path))
    return results


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if min(args.batch, args.jobs) < 1:
        parser.error("--batch and --jobs must be at least 1")
    if args.plot and (args.plot.suffix not in (".svg", ".png") or not find_spec("matplotlib")):
        parser.error("--plot needs matplotlib, and a file name that ends in .svg or .png")
    try:
        models, runners = expand(args.models, MODEL_GROUPS), expand(args.runners, RUNNER_GROUPS)
        results = read_results(args.render) if args.render else None
        for path in filter(None, (args.json, args.plot)):
            path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{type(error).__name__}: {error}")
    if results is None:
        cases = [Case(model, args.batch, args.cache.resolve(), args.exporter) for model in models]
        settings = Settings(args.seconds, args.jobs, args.timeout, args.prepare_timeout, args.json)
        results = run_suite(cases, runners, settings)
        print(f"Logs are in {args.cache / 'logs'}\n")
    print(markdown(results), flush=True)
    if args.plot:
        draw(results, args.plot)
    ours = [name for name, runner in RUNNERS.items() if runner.family == "vkinfer"]
    faults = [cell for name in ours for cell in results.cells.get(name, {}).values() if cell.status != "ok"]
    return int(bool(faults) or any(name in results.absent for name in ours))


if __name__ == "__main__":
    sys.exit(main())
