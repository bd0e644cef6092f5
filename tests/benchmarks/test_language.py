"""The language benchmark's models and outcomes."""

import numpy as np
import pytest

from benchmarks.language.architectures import ARCHITECTURES
from benchmarks.language.graphs import write_model
from benchmarks.language.report import Results, markdown, outcomes
from benchmarks.results import Cell
from tests.support.decoding import greedy_steps
from tests.support.models import onnxruntime_session

TASKS = ["prefill 512", "decode 128", "decode 2048"]


def results_of(**times):
    cells = {
        runner.replace("_", "-"): {
            task: Cell("ok", error=1e-3, median_ms=ms) if ms else Cell("wrong", "off")
            for task, ms in zip(TASKS, row, strict=True)
        }
        for runner, row in times.items()
    }
    return Results("a card", TASKS, {"llama-1b": cells}, {"llama-1b": {"vkinfer-f16": 100, "vkinfer-int4": 41}})


def test_each_target_is_judged_at_every_context_against_the_faster_peer():
    results = results_of(
        vkinfer_f16=(5, 1, 2),
        vkinfer_int4=(9, 0.5, 1),
        webgpu=(9, 9, 20),
        webgpu_graph=(9, 6, 9),
        torch_graph=(3, 1, 1.9),
    )
    assert [outcome.result for outcome in outcomes(results)] == ["**missed**", "met", "met", "met", "**missed**"]
    assert "6.00x at 128 tokens, 4.50x at 2048 tokens" in markdown(results)


def test_our_wrong_result_is_a_miss_and_a_peers_leaves_the_target_open():
    results = results_of(vkinfer_f16=(None, 1, 1), webgpu=(9, 9, None), torch_graph=(3, 1, 1))
    assert [outcome.result for outcome in outcomes(results)][:4] == [
        "not measured",
        "met",
        "**missed**",
        "not measured",
    ]


@pytest.mark.parametrize("name", ["toy-gpt2", "toy-llama"])
def test_every_variant_of_a_graph_is_the_references_model(tmp_path, name):
    pytest.importorskip("torch")
    from benchmarks.language.pytorch import reference_logits

    model, prompt = ARCHITECTURES[name], [3, 1, 4, 1, 5]
    write_model(model, tmp_path)
    wanted = reference_logits(model, tmp_path, prompt)
    for variant in ("float16", "int4", "captured"):
        logits = next(greedy_steps(onnxruntime_session(tmp_path / f"{variant}.onnx"), prompt))
        np.testing.assert_allclose(logits, wanted, atol=1e-2 * np.abs(wanted).max())
