"""Tells a working driver from one that merely opens, and finds how to do without what it gets wrong."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from vkinfer.core.errors import DeviceError, LaunchError
from vkinfer.core.traits import Traits
from vkinfer.gpu.device import Check, Device
from vkinfer.gpu.discovery import probes
from vkinfer.gpu.discovery.fragments import has_known_fragments
from vkinfer.gpu.vulkan.features import Setup
from vkinfer.gpu.vulkan.workarounds import Workaround

_FEATURES: dict[str, tuple[str, Any]] = {
    "subgroup_size": ("subgroups", None),
    "matrix_shape": ("matrix units", None),
    "integer_matrix_shape": ("int8 matrix units", None),
    "bfloat16_matrices": ("bfloat16 matrix units", False),
    "integer_dot": ("integer dot products", False),
    "packed_float16": ("packed float16 arithmetic", False),
}
"""The traits that a check may switch off, each with its name in messages and its value when it is off."""

_MATRIX_UNITS = ("matrix_shape", "integer_matrix_shape", "bfloat16_matrices")
_FLOAT16 = ("packed_float16", *_MATRIX_UNITS)


@dataclass(frozen=True)
class _Remedy:
    workaround: Workaround
    description: str
    wanted: bool = True
    """False if the remedy is to do without the workaround."""


_FLOAT_CONTROLS = _Remedy(Workaround.FLOAT_CONTROLS, "shaders ask for IEEE 754 arithmetic")
_PRECISE_SUMS = _Remedy(Workaround.PLAIN_SUMS, "shaders keep every `precise`", wanted=False)
_EXACT_HALVES = _Remedy(Workaround.ROUNDING, "shaders round in integer arithmetic")
_SPLIT_PRODUCTS = _Remedy(Workaround.FMA, "division splits its products")


@dataclass(frozen=True)
class _Trial:
    name: str
    probe: Callable[[Traits], probes.Probe]
    remedy: _Remedy | None = None
    """What to try if the probe fails. It is kept only if the probe then passes."""
    features: tuple[str, ...] = ()
    """The traits that rely on the operations, and are switched off otherwise. With none, all kernels do."""

    def applies(self, traits: Traits) -> bool:
        return not self.features or any(getattr(traits, name) for name in self.features)


# A remedy changes the pipelines of all later trials. The last two are the usual ones, and affect no other probe.
_TRIALS = (
    _Trial("compute", probes.compute),
    _Trial("inf and NaN", probes.special_values, _FLOAT_CONTROLS),
    _Trial("masks", probes.masks, _FLOAT_CONTROLS),
    _Trial("exact sums", probes.exact_sums, _PRECISE_SUMS),
    _Trial("subgroups", probes.subgroups, features=("subgroup_size", *_MATRIX_UNITS)),
    _Trial("integer dot products", probes.integer_dots, features=("integer_dot", "integer_matrix_shape")),
    _Trial("float16 casts", probes.float16_casts, _FLOAT_CONTROLS, _FLOAT16),
    _Trial("float16 arithmetic", probes.float16_arithmetic, features=_FLOAT16),
    _Trial("float16 limits", probes.float16_limits, _FLOAT_CONTROLS, ("packed_float16",)),
    _Trial("matrix units", probes.float16_matrices, features=_MATRIX_UNITS),
    _Trial("int8 matrix units", probes.int8_matrices, features=("integer_matrix_shape",)),
    _Trial("bfloat16 matrix units", probes.bfloat16_matrices, features=("bfloat16_matrices",)),
    _Trial("float16 rounding", probes.packing, _EXACT_HALVES),
    _Trial("fused multiply-add", probes.division, _SPLIT_PRODUCTS),
)


@dataclass(frozen=True)
class Verdict:
    """The checks that were made, and how they change a device's setup."""

    checks: tuple[Check, ...]
    workarounds: frozenset[Workaround]
    known_fragments: bool = False

    def applied_to(self, offered: Setup) -> Setup:
        off = {name: _FEATURES[name][1] for check in self.checks for name in check.switched_off}
        traits = replace(offered.traits, known_fragments=self.known_fragments, **off)
        return replace(offered, traits=traits, workarounds=self.workarounds)


def self_check(device: Device) -> tuple[Check, ...]:
    """Run every check now, and leave the device as it is. A fault that has no remedy raises DeviceError."""
    return examine(device).checks


def examine(device: Device) -> Verdict:
    """Try all that the driver offers, whatever the device uses now."""
    verdict = Verdict((), device.offered.workarounds)
    subject = device.configured(device.offered)
    builds = _start_compiling(subject)
    try:
        for trial in _TRIALS:
            if trial.applies(subject.traits):
                check, subject = _judge(trial, subject)
                verdict = Verdict((*verdict.checks, check), subject.setup.workarounds)
                if check.switched_off:
                    subject = subject.configured(verdict.applied_to(device.offered))
    finally:
        wait(builds)  # Some may not have been needed. A driver can crash if the process ends while it compiles.
    return replace(verdict, known_fragments=has_known_fragments(subject))


def _start_compiling(device: Device) -> list[Future[None]]:
    """Build all the probes' pipelines at once, in the background."""
    builds = []
    for trial in _TRIALS:
        if trial.applies(device.traits):
            with contextlib.suppress(LaunchError):  # The trial itself reports that.
                builds += device.prepare([trial.probe(device.traits).dispatch], wait=False)
    return builds


def _judge(trial: _Trial, device: Device) -> tuple[Check, Device]:
    """Return the trial's result, and the device with any workaround that it showed to be needed."""
    fault = _fault(trial, device)
    if not fault:
        return Check(trial.name, passed=True), device
    remedy, setup = trial.remedy, device.setup
    if remedy and (remedy.workaround in setup.workarounds) != remedy.wanted:
        mended = device.configured(replace(setup, workarounds=setup.workarounds ^ {remedy.workaround}))
        if not _fault(trial, mended):
            return Check(trial.name, passed=False, detail=fault, remedy=remedy.description), mended
    if not trial.features:
        raise DeviceError(
            f'{device.info.name} failed the check "{trial.name}": {fault}. Its results could be wrong, so vkinfer '
            "does not use it. Update its driver, or set VKINFER_SELF_CHECK=0 to use it regardless."
        )
    off = tuple(name for name in trial.features if getattr(device.traits, name))
    description = f"switched off {', '.join(_FEATURES[name][0] for name in off)}"
    return Check(trial.name, passed=False, detail=fault, remedy=description, switched_off=off), device


def _fault(trial: _Trial, device: Device) -> str:
    try:
        return probes.find_fault(device, trial.probe(device.traits))
    except DeviceError as error:
        # An optional feature fails if its shader cannot be compiled. Other errors, such as a timeout, prove nothing.
        if trial.features and type(error) in (DeviceError, LaunchError):
            return str(error).rstrip(".")
        raise
