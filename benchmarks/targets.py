"""The project's speed and memory targets, each judged from the results."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.cases import MODEL_GROUPS, TITLES, TUNED_MODELS
from benchmarks.probes import forest, int8
from benchmarks.results import Results, Table
from benchmarks.runners import RUNNER_GROUPS, RUNNERS

VULKAN = [name for name, runner in RUNNERS.items() if runner.family == "vulkan"]
VULKAN_F32 = [name for name in VULKAN if RUNNERS[name].precision == "float32"]
PRECISIONS = {"f16": "torch-compile-f16", "f32": "torch-graph-f32"}


class Outcome(NamedTuple):
    target: str
    figure: str = ""
    result: str = "not measured"


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def outcomes(results: Results) -> Iterator[Outcome]:
    tables = {table.batch: table for table in results.tables}
    one, many, core = tables.get(1, Table(1)), tables.get(32, Table(32)), MODEL_GROUPS["core"]
    peer, f32_peer, compiled = "the fastest Vulkan peer", "the fastest f32 Vulkan peer", ["torch-compile-f16"]
    yield _speed_up(f"f16, batch 1: 2x {peer} on the five core models", one, "vkinfer-f16", VULKAN, 2, core)
    yield _speed_up(f"f32, batch 1: ahead of {f32_peer} on the five", one, "vkinfer-f32", VULKAN_F32, 1, core)
    yield _speed_up(f"f16, batch 1: 5x {peer} on each model", one, "vkinfer-f16", VULKAN, 5)
    yield _mean_time("f16, batch 1: at most 1.25x torch.compile's time", one, "vkinfer-f16", compiled, 1.25)
    yield _mean_time("f16, batch 1: the further goal of 0.9x", one, "vkinfer-f16", compiled, 0.9)
    yield _speed_up(f"f32, batch 1: 3x {f32_peer} on each model", one, "vkinfer-f32", VULKAN_F32, 3)
    yield _mean_time("f32, batch 1: no slower than a CUDA graph", one, "vkinfer-f32", ["torch-graph-f32"], 1)
    yield _speed_up("f16, batch 32: 5x ORT WebGPU on each model", many, "vkinfer-f16", RUNNER_GROUPS["webgpu"], 5)
    yield _mean_time("f16, batch 32: at most 1.5x torch.compile's time", many, "vkinfer-f16", compiled, 1.5)
    yield _speed_up(f"f16, no matrix units: 2x {peer} on each model", one, "plain-f16", VULKAN, 2)
    yield _all_models(one, "f16", 0.9, 1.3)
    yield _all_models(one, "f32", 0.7, 0.7)
    lead = f"Each of all models, f16, on the device: 5x {peer}"
    yield _speed_up(lead, one, "vkinfer-f16", VULKAN, 5, list(TITLES), on_device=True)
    batched = "The first nine, f16, batch 32, on the device: at most 1.05x torch.compile's time"
    yield _mean_time(batched, many, "vkinfer-f16", compiled, 1.05, on_device=True)
    yield _gemm(results, "f16", 0.60)
    yield _gemm(results, "f32", 0.75)
    yield _one_op(results)
    yield _chain(results)
    yield _training(results)
    yield from (_int8(results, name, network.title) for name, network in int8.NETWORKS.items())
    yield _forest(results)
    yield from (_first_result(results, state, model) for model in ("", "sd-unet") for state in ("cold", "warm"))
    yield from (_new_length(results, precision) for precision in PRECISIONS)
    yield _loading(results)
    yield from _memory(results)


def judged(target: str, figure: str, met: bool) -> Outcome:
    return Outcome(target, figure, "met" if met else "**missed**")


def _ratios(
    table: Table, ours: str, peers: Sequence[str], models: Sequence[str], *, on_device: bool = False
) -> tuple[dict[str, float], list[str]]:
    """The fastest peer's time over ours where both have one, and the models on which we gave no right result."""
    row = table.cells.get(ours, {})
    pairs = {model: [table.fastest(side, model, on_device=on_device) for side in (peers, [ours])] for model in models}
    ratios = {model: theirs / mine for model, (theirs, mine) in pairs.items() if theirs and mine}
    return ratios, [TITLES[model] for model in models if model in row and row[model].status != "ok"]


def _over_models(target: str, figure: str, met: bool, measured: int, models: int, faults: Sequence[str]) -> Outcome:
    if faults:
        return judged(target, f"no right result on {', '.join(faults)}" + (f"; {figure}" if figure else ""), False)
    if not measured:
        return Outcome(target)
    outcome = judged(target, figure, met)
    coverage = f" ({measured} of {models} models compared)" if measured < models else ""
    return outcome._replace(result=outcome.result + coverage)


def _speed_up(
    target: str,
    table: Table,
    ours: str,
    peers: Sequence[str],
    least: float,
    models: Sequence[str] = TUNED_MODELS,
    *,
    on_device: bool = False,
) -> Outcome:
    ratios, faults = _ratios(table, ours, peers, models, on_device=on_device)
    short = [f"{TITLES[model]} {number(ratio)}x" for model, ratio in ratios.items() if ratio < least]
    figure = f"{number(min(ratios.values()))}x to {number(max(ratios.values()))}x" if ratios else ""
    figure += f"; short on {', '.join(short)}" if short else ""
    return _over_models(target, figure, not short, len(ratios), len(models), faults)


def _mean_time(
    target: str, table: Table, ours: str, peers: Sequence[str], most: float, *, on_device: bool = False
) -> Outcome:
    ratios, faults = _ratios(table, ours, peers, TUNED_MODELS, on_device=on_device)
    mean = 1 / geometric_mean(ratios.values()) if ratios else 0
    figure = f"geometric mean {number(mean)}x" if ratios else ""
    return _over_models(target, figure, mean <= most, len(ratios), len(TUNED_MODELS), faults)


def _all_models(table: Table, precision: str, most_mean: float, most: float) -> Outcome:
    """The other targets cover only the models for which the kernels were tuned."""
    target = f"All models, {precision}, on the device: at most {most_mean}x PyTorch's time, and {most}x on each"
    ratios, faults = _ratios(table, f"vkinfer-{precision}", [PRECISIONS[precision]], list(TITLES), on_device=True)
    mean = 1 / geometric_mean(ratios.values()) if ratios else 0
    slow = [f"{TITLES[model]} {number(1 / ratio)}x" for model, ratio in ratios.items() if 1 / ratio > most]
    figure = (f"geometric mean {number(mean)}x" if ratios else "") + (f"; slow on {', '.join(slow)}" if slow else "")
    return _over_models(target, figure, mean <= most_mean and not slow, len(ratios), len(TITLES), faults)


def _values(results: Results, probe: str) -> dict[str, float]:
    return results.readings[probe].values if probe in results.readings else {}


def _unjudged(target: str, results: Results, probe: str, figure: str = "") -> Outcome:
    """For a target that lacks a figure. Our own failure is a miss; a peer's is not."""
    if probe in results.readings and results.readings[probe].failure:
        return judged(target, "vkinfer failed", False)
    return Outcome(target, figure)


def _gemm(results: Results, precision: str, share: float) -> Outcome:
    target, probe = f"GEMM 4096³, {precision}: {share:.0%} of cuBLAS", f"gemm/vkinfer-{precision}"
    ours, theirs = _values(results, probe), _values(results, f"gemm/{PRECISIONS[precision]}")
    figure = f"{number(ours['tflops'])} TFLOP/s" if ours else ""
    if not ours or not theirs:
        return _unjudged(target, results, probe, figure)
    reached = ours["tflops"] / theirs["tflops"]
    return judged(target, f"{reached:.1%}: {figure} against {number(theirs['tflops'])}", reached >= share)


def _one_op(results: Results) -> Outcome:
    target, probe = "A one-op model, warm: at most 60 µs", "one-op/vkinfer-f32"
    if not (ours := _values(results, probe)):
        return _unjudged(target, results, probe)
    return judged(target, f"{number(ours['us'])} µs ({results.readings[probe].subject})", ours["us"] <= 60)


def _chain(results: Results) -> Outcome:
    target, probe = "Ten jitted elementwise ops on 64M floats: 80% of the copy bandwidth", "chain/vkinfer-f32"
    if not (ours := _values(results, probe)):
        return _unjudged(target, results, probe)
    cuda = _values(results, "chain/torch-graph-f32").get("copy_gb_per_s", 0)
    copy, way = max((ours["copy_gb_per_s"], results.readings[probe].subject), (cuda, "CUDA"))
    reached = ours["gb_per_s"] / copy
    figure = f"{reached:.1%}: {number(ours['gb_per_s'])} GB/s against {number(copy)} for the fastest copy, by {way}"
    return judged(target, figure, reached >= 0.8)


def _training(results: Results) -> Outcome:
    target, probe = "A LeNet-5 training step at batch 64: 3x PyTorch CUDA eager", "train/vkinfer-f32"
    ours, theirs = _values(results, probe), _values(results, "train/torch-graph-f32")
    figure = f"{number(ours['us'])} µs" if ours else ""
    if not ours or not theirs:
        return _unjudged(target, results, probe, figure)
    reached = theirs["eager_us"] / ours["us"]
    figure += f" against {number(theirs['eager_us'])}, and {number(theirs['graph_us'])} as a CUDA graph"
    return judged(target, f"{number(reached)}x: {figure}", reached >= 3)


def _int8(results: Results, name: str, title: str) -> Outcome:
    target, probe = f"int8, {title}: no slower than f32, in under 30% of its weight memory", "int8/vkinfer-f32"
    if not (ours := _values(results, probe)):
        return _unjudged(target, results, probe)
    ours = {key.removeprefix(f"{name}_"): value for key, value in ours.items()}
    slowest, largest = (max(ours[f"{form}_{unit}"] for form in int8.FORMS) for unit in ("ms", "mb"))
    times = ", ".join(f"{form} {number(ours[f'{form}_ms'])}" for form in int8.FORMS)
    figure = f"{times} ms against {number(ours['float_ms'])}; {number(largest)} MB against {number(ours['float_mb'])}"
    return judged(target, figure, slowest <= ours["float_ms"] and largest < 0.3 * ours["float_mb"])


def _forest(results: Results) -> Outcome:
    target = f"A forest of {forest.TREES} trees on {forest.ROWS:,} rows: 5x onnxruntime on {forest.THREADS} CPU threads"
    probe = "forest/vkinfer-f32"
    if not (ours := _values(results, probe)):
        return _unjudged(target, results, probe)
    reached = ours["onnxruntime_ms"] / ours["ms"]
    figure = f"{number(reached)}x: {number(ours['ms'])} ms against {number(ours['onnxruntime_ms'])}"
    figure += f" ({results.readings[probe].subject})"
    if (ours["trees"], ours["rows"]) != (forest.TREES, forest.ROWS):
        return Outcome(target, figure)
    return judged(target, figure, reached >= 5)


def _first_result(results: Results, state: str, model: str) -> Outcome:
    title = TITLES[model or "resnet50"]
    target = f"First result, {title} f32, imports included, caches {state}: no later than ORT WebGPU"
    probe, peer = (f"first-result/{runner}/{model}".rstrip("/") for runner in ("vkinfer-f32", "webgpu-f32"))
    ours, theirs = (_values(results, name).get(f"{state}_s") for name in (probe, peer))
    figure = f"{number(ours)} s" if ours else ""
    if not ours or not theirs:
        return _unjudged(target, results, probe, figure)
    return judged(target, f"{figure} against {number(theirs)}", ours <= theirs)


def _new_length(results: Results, precision: str) -> Outcome:
    target = f"A length not seen before, MiniLM {precision}: at most 15 ms, and no pipeline built"
    probe = f"new-length/vkinfer-{precision}"
    if not (ours := _values(results, probe)):
        return _unjudged(target, results, probe)
    median, worst, built = ours["cold_median_ms"], ours["cold_worst_ms"], ours["cold_pipelines"]
    figure = f"median {number(median)} ms, worst {number(worst)} ms, {built:.0f} pipelines built"
    return judged(target, f"{figure} ({results.readings[probe].subject})", worst <= 15 and not built)


def _loading(results: Results) -> Outcome:
    target, probe = "Load time linear to 100,000 nodes (within 1.5x), and too many refused in 1 s", "load/vkinfer-f32"
    if not (ours := _values(results, probe)):
        return _unjudged(target, results, probe)
    few, many, refusal = ours["few_us_per_node"], ours["many_us_per_node"], ours["refusal_s"]
    figure = f"{number(few)} µs a node at 10,000 and {number(many)} at 100,000; refused in {number(refusal)} s"
    return judged(target, figure, many <= 1.5 * few and refusal <= 1)


def _memory(results: Results) -> Iterator[Outcome]:
    probes = [name for name in results.readings if name.startswith("memory/")]
    for probe in probes or ["memory/vkinfer-f32/resnet50"]:
        title = TITLES[probe.rpartition("/")[2]]
        device = f"Device memory, {title} f32: weights + 1.2x the graph's peak of live activations"
        host = f"Host memory, {title}: no second copy of the weights (under half their size beyond the file's)"
        if not (mb := _values(results, probe)):
            yield from (_unjudged(target, results, probe) for target in (device, host))
            continue
        allowed = mb["weights"] + 1.2 * mb["activations"]
        figure = f"{mb['device']:.1f} MB in buffers ({mb['reserved']:.0f} reserved) against {allowed:.1f}"
        yield judged(device, figure, mb["device"] <= allowed)
        figure = f"{mb['host_beyond_file']:.0f} MB beyond the file, with {mb['weights']:.0f} MB of weights"
        yield judged(host, figure, mb["host_beyond_file"] < mb["weights"] / 2)
