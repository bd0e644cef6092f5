"""`vkinfer tune`: autotune a model's kernels on a device, and store the fastest in the tuning cache."""

import argparse

from vkinfer.cli.options import add_model_arguments, announce_feeds, open_runner, positive
from vkinfer.gpu.shaders.disk_cache import cache_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--candidates", type=positive, metavar="N", help="how many to try for each kernel (default: 8)")


def run(args: argparse.Namespace) -> int:
    with open_runner(args) as runner:
        runner.ignore_tuning_cache()
        tuning = runner.autotune(announce_feeds(args, runner), args.candidates)
    if not tuning.problems:
        print("The model has no matrix multiplication, convolution or attention that can be tuned.")
        return 0
    print(f"Problems: {tuning.problems}, candidates timed: {tuning.timed}, on {runner.device.name} in {args.precision}")
    if tuning.refused:
        print(f"Candidates left out, because they changed the outputs or could not run: {tuning.refused}")
    for tuned in tuning.tuned_kernels:
        times = f"{1e6 * tuned.default_seconds:9.1f} -> {1e6 * tuned.seconds:9.1f} us"
        print(f"{times}  {tuned.kernel}: {tuned.option}")
    if tuning.run_seconds:
        before, after = tuning.run_seconds
        print(f"A whole run without transfers: {1e3 * before:.3f} ms by default, {1e3 * after:.3f} ms tuned")
    if tuning.tuned_kernels:
        print(f"Later sessions take these kernels from {cache_dir()}, if it can be written")
    else:
        print("Nothing was clearly faster, so the defaults stay")
    return 0
