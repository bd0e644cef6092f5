"""Time any language model through the scheduler: prompts, single sequences, and many requests at once.

    python -m benchmarks.language.scheduling model.gguf

The prompts are random tokens, no prefix is reused, and stop tokens are ignored. The exit status is 1 if a request in
the batch ends with other logits than its tokens give when they are read as one prompt.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import vkinfer
from vkinfer.generation.driver import Continuation, Driver
from vkinfer.runtime.plans.specialiser import HOT_RUNS

SETTLING = 8
"""Steps before those that are timed."""
TOLERANCE = 2e-2
"""The logits of a request in a batch may be off by this share of the largest."""
MEMORY = "MB on the device"
"""All that vkinfer has reserved, but for staging buffers, which are in the host's memory."""
_LOWEST_TOKENS = 256


def start(driver: Driver, length: int, count: int, seed: int = 0) -> Continuation:
    return driver.continuation(_prompt(length, seed), count, reuse=False)


def prompt_rate(driver: Driver, length: int) -> float:
    """Return the tokens per second at which a prompt is read, up to its first token."""
    before = time.perf_counter()
    next(start(driver, length, 1))
    return length / (time.perf_counter() - before)


def token_rate(driver: Driver, context: int, steps: int, requests: int = 1) -> float:
    """Return the tokens per second of all requests together, over `steps` steps that end near `context`."""
    # The first requests get ahead while the other prompts are read. None may end before the last has been timed.
    length, count = context - steps - SETTLING - 1, SETTLING + steps + 1 + 2 * (requests - 1)
    rounds = zip(*[start(driver, length, count, seed) for seed in range(requests)], strict=True)
    times = [time.perf_counter() for _ in islice(rounds, SETTLING + steps)]
    return requests * steps / (times[-1] - times[SETTLING - 1])


def batch_error(driver: Driver, length: int, requests: int) -> float:
    """Return the error of the logits that the last of several requests gets, as a share of the largest."""
    batch = [start(driver, length, SETTLING + 2 * requests * (seed > 0), seed) for seed in reversed(range(requests))]
    for continuation in batch[:-1]:
        next(continuation)
    *others, last = batch.pop()
    batch.clear()
    (alone,) = driver.continuation(_prompt(length, 0) + [chosen.token for chosen in others], 1, reuse=False)
    assert last.logits is not None
    assert alone.logits is not None
    actual, wanted = (logits.numpy().astype(np.float32) for logits in (last.logits, alone.logits))
    return float(np.abs(actual - wanted).max() / np.abs(wanted).max())


def rate_names(prompts: Sequence[int], contexts: Sequence[int], requests: int) -> list[str]:
    names = [*(f"prompt of {length}" for length in prompts), *(f"one request at {context}" for context in contexts)]
    return [f"tokens/s, {name}" for name in (*names, f"{requests} requests at {contexts[0]}")]


def tasks(
    driver: Driver, prompts: Sequence[int], contexts: Sequence[int], steps: int, requests: int
) -> Iterator[tuple[str, Callable[[], float]]]:
    """Yield the name of each rate, and a function that measures it once."""
    measures = [partial(prompt_rate, driver, length) for length in prompts]
    measures += [partial(token_rate, driver, context, steps) for context in contexts]
    measures.append(partial(token_rate, driver, contexts[0], steps, requests))
    return zip(rate_names(prompts, contexts, requests), measures, strict=True)


def _prompt(length: int, seed: int) -> list[int]:
    return list(map(int, np.random.default_rng(seed).integers(_LOWEST_TOKENS, size=length)))


def add_sizes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=int, nargs="+", default=[512, 8192], help="their lengths (default: %(default)s)")
    add("--contexts", type=int, nargs="+", default=[128, 16384], help="default: %(default)s")
    add("--steps", type=int, default=48, help="timed at each context (default: %(default)s)")
    add("--requests", type=int, default=32, help="at once, at the first context (default: %(default)s)")
    add("--rounds", type=int, default=3, help="for each median, after a warm-up (default: %(default)s)")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.language.scheduling",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", help="what `vkinfer generate` takes")
    add("--precision", choices=["float32", "float16"], default="float16")
    add_sizes(parser)
    add("--json", type=Path, metavar="FILE", help="write the results here")
    args = parser.parse_args()
    if min(args.steps, args.requests, args.rounds, *args.prompts, min(args.contexts) - args.steps - SETTLING - 1) < 1:
        parser.error(
            f"all numbers must be positive, and a context must hold a prompt and {SETTLING + 1} + --steps more"
        )

    before = time.perf_counter()
    with vkinfer.LanguageModel(args.model, precision=args.precision, max_batch=args.requests) as model:
        driver, longest = model._driver, max(*args.prompts, *args.contexts, args.contexts[0] + 2 * args.requests + 8)
        if longest > (model.context_length or longest):
            parser.error(f"that needs a context of {longest} tokens, and the model's is {model.context_length}")
        next(start(driver, args.contexts[0] - 1, 1))
        results = {"seconds to load and give a token": time.perf_counter() - before}
        for name, measure in tasks(driver, args.prompts, args.contexts, args.steps, args.requests):
            # Once a prompt is hot, its chunks get plans of their own in the background, one after the other.
            for _ in range(2 * HOT_RUNS if "prompt" in name else 1):
                measure()
                driver.engine.specialiser.wait()
            results[name] = statistics.median([measure() for _ in range(args.rounds)])
        results[MEMORY] = driver.engine.device.memory_in_use().reserved_storage_bytes / 1e6
        error = results["error of logits in a batch"] = batch_error(driver, args.contexts[0], args.requests)
    print("\n".join(f"{figure:12.5g}  {name}" for name, figure in results.items()))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
