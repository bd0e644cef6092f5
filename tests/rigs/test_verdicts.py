"""The rigs fail when they should. These tests fetch nothing."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ci.rigs import compiling, metal
from ci.rigs.jobs import Job, run_all
from ci.rigs.workloads import WORKLOADS
from tests.support.kernel_choices import LARGE, shaders
from vkinfer import DeviceError
from vkinfer.gpu import PipelineStatistics, debug


def gpu(report):
    """A device whose compiler says `report(shader)` of each pipeline."""
    traits = replace(LARGE, bfloat16_matrices=False)
    return SimpleNamespace(traits=traits, statistics=lambda dispatches: [report(each.shader) for each in dispatches])


def verdict(report):
    pipelines, errors = compiling.compile_all(gpu(report), ["vit:float32:1"])
    return [*errors, *compiling.faults(pipelines)]


def test_a_spill_is_reported_with_its_model_and_its_tile():
    assert verdict(lambda _: PipelineStatistics(32, {"Spills": 0})) == []
    (fault,) = verdict(lambda shader: PipelineStatistics(32, {"Spills": 7 * shader.startswith("attention_fma")}))
    assert fault.startswith("vit:float32:1: attention_fma") and "spills (7) AttentionTiling(" in fault


def test_missing_statistics_compile_errors_and_validation_messages_are_faults():
    def refuse(_):
        debug.messages.append("a message")
        raise DeviceError("no compiler")

    assert "has no statistics" in verdict(lambda _: None)[0]
    assert verdict(refuse) == ["vit:float32:1: no compiler", "vit:float32:1: the validation layer reports a message"]


@pytest.mark.parametrize(
    ("name", "shader"),
    [
        ("resnet50:int8:1", "int8_tiled"),
        ("bert:int8:1", "int8_tiled"),
        ("unet:float32:1", "winograd"),
        ("whisper:float32:1", "attention_fma"),
        ("recurrent:float32:32", "recurrent_tiles"),
    ],
)
def test_a_model_reaches_the_kernel_that_it_stands_for(name, shader):
    (plan,) = WORKLOADS[name](gpu(None))
    assert shader in shaders(plan)


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("kernel void main0(device uint* a [[buffer(30)]])", None),
        ("kernel void main0(device uint* a [[buffer(31)]])", "31 buffers"),
        ("kernel void main0() {\n double2 x;\n}", "double2 x;"),
        ("", "no kernel"),
    ],
)
def test_what_metal_would_refuse_is_found(source, found):
    assert metal.problem(source) is None if found is None else found in metal.problem(source)


def test_one_failed_job_fails_the_run_and_stops_no_other(capsys):
    programs = {"bad": "raise SystemExit(3)", "good": "print('ran')"}
    jobs = [Job(name, [sys.executable, "-c", program], dict(os.environ)) for name, program in programs.items()]
    assert (run_all(jobs, workers=1), run_all(jobs[1:], workers=1)) == (1, 0)
    assert capsys.readouterr().out.count("ran") == 2
