"""Time vkinfer beside llama.cpp's Vulkan back end, on the same GGUF files, and judge the project's targets.

    python -m benchmarks.language.llama_cpp --programs llama.cpp/bin

`--programs` is the folder of `llama-bench` and `llama-batched-bench`. The files have the shapes of Llama-3.2-1B and
Llama-3.1-8B, and random weights. They take 11 GB in the cache folder. llama.cpp runs with flash attention, and
otherwise with its defaults. The exit status is 1 if either side fails.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.language import random_gguf, scheduling
from benchmarks.suite import describe_machine, prepare_environment
from benchmarks.targets import number

START = "seconds from start to the first token"
SHORT_PROMPT = "a b c d e f g h"
"""Sixteen tokens, with the one that starts a text."""
LEAST_RATIOS = {"tokens/s, one request": 1.8, "tokens/s": 2.0}
MOST_RATIOS = {scheduling.MEMORY: 1.1, START: 1.5}

Figures = dict[str, float]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
    return done


def start_seconds(*command: object) -> float:
    """Time a whole process. The other measurements have warmed the file's pages and the driver's cache."""
    times = []
    for _ in range(2):
        before = time.perf_counter()
        run(*command)
        times.append(time.perf_counter() - before)
    return min(times)


def ours(file: Path, args: argparse.Namespace) -> Figures:
    sizes = ["--prompts", *args.prompts, "--contexts", *args.contexts, "--steps", args.steps]
    sizes += ["--requests", args.requests, "--rounds", args.rounds]
    results = file.with_suffix(".json")
    run(sys.executable, "-m", scheduling.__name__, file, *sizes, "--json", results)
    options = ["--raw", "--max-tokens", 1, "--precision", "float16"]
    seconds = start_seconds(sys.executable, "-m", "vkinfer", "generate", *options, file, SHORT_PROMPT)
    return {**json.loads(results.read_text(encoding="utf-8")), START: seconds}


def theirs(file: Path, args: argparse.Namespace) -> Figures:
    bench = [args.programs / "llama-bench", "-m", file, "-fa", 1, "-o", "json", "-v"]
    # Its first rounds can be slow, so it gets more, and the median counts.
    rounds, depths = args.rounds + 2, [context - args.steps for context in args.contexts]
    reading = run(*bench, "-r", rounds, "-n", 0, "-p", ",".join(map(str, args.prompts)))
    writing = run(*bench, "-r", rounds, "-n", args.steps, "-p", 0, "-d", ",".join(map(str, depths)))
    tests = [*json.loads(reading.stdout), *json.loads(writing.stdout)]
    if not all("Vulkan" in test["backends"] and test["gpu_info"] for test in tests):
        sys.exit("llama.cpp did not run on a Vulkan device")
    rates = [statistics.median(test["samples_ts"]) for test in tests]

    sizes = ["-npp", depths[0], "-ntg", args.steps, "-npl", ",".join([str(args.requests)] * rounds)]
    sizes += ["-c", 2 * args.requests * args.contexts[0]]
    batched = run(args.programs / "llama-batched-bench", "-m", file, "-fa", "on", *sizes, "--output-format", "jsonl")
    lines = [json.loads(line) for line in batched.stdout.splitlines() if line.startswith("{")]
    rates.append(statistics.median(line["speed_tg"] for line in lines))

    figures = dict(zip(scheduling.rate_names(args.prompts, args.contexts, args.requests), rates, strict=True))
    seconds = start_seconds(*bench[:5], "-r", 1, "-p", 16, "-n", 0, "--no-warmup")
    return {**figures, scheduling.MEMORY: logged_megabytes(writing.stderr), START: seconds}


def logged_megabytes(log: str) -> float:
    """Add up the largest buffers for weights, for the cache and for activations that llama.cpp had on the device."""
    sizes = [re.findall(rf"Vulkan\d+ {use} buffer size = *([\d.]+) MiB", log) for use in ("model", "KV", "compute")]
    return sum(max(map(float, found)) for found in sizes) * 2**20 / 1e6


def rows(title: str, mine: Figures, peer: Figures) -> Iterator[str]:
    for name, figure in peer.items():
        ratio = mine[name] / figure
        if name in MOST_RATIOS:
            target, met = f"at most {MOST_RATIOS[name]}x", ratio <= MOST_RATIOS[name]
        else:
            least = next(least for start, least in LEAST_RATIOS.items() if name.startswith(start))
            target, met = f"at least {least}x", ratio >= least
        cells = [title, name, number(mine[name]), number(figure), f"{ratio:.2f}x", target]
        yield f"| {' | '.join(cells)} | {'met' if met else '**missed**'} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.language.llama_cpp",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--programs", type=Path, required=True, metavar="FOLDER")
    add("--shapes", nargs="+", default=["1B", "8B"], choices=random_gguf.SHAPES)
    add("--quantizations", nargs="+", default=random_gguf.QUANTIZATIONS, choices=random_gguf.QUANTIZATIONS)
    add("--cache", type=Path, default=user_cache_path("vkinfer-benchmarks"), help="for the files: %(default)s")
    scheduling.add_sizes(parser)
    args = parser.parse_args(arguments)
    prepare_environment(args.cache.resolve())
    files = {pair: args.cache / "llama-{}-{}.gguf".format(*pair) for pair in product(args.shapes, args.quantizations)}
    with ProcessPoolExecutor() as pool:
        missing = [
            (file, random_gguf.SHAPES[shape], kind) for (shape, kind), file in files.items() if not file.exists()
        ]
        for written in [pool.submit(random_gguf.write, *each) for each in missing]:
            written.result()
    print(describe_machine(), end="\n\n")
    print("| File | Figure | vkinfer | llama.cpp | Ratio | Target | |\n|---|---|--:|--:|--:|---|---|")
    for pair, file in files.items():
        print("\n".join(rows(" ".join(pair), ours(file, args), theirs(file, args))), flush=True)


if __name__ == "__main__":
    main()
