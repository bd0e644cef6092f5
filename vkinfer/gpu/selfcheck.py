"""Small computations with known answers, to tell a working driver from one that merely opens."""

import numpy as np

from vkinfer.core.errors import DeviceError
from vkinfer.gpu.commands import Dispatch, Span
from vkinfer.gpu.device import Device


def self_check(device: Device) -> list[str]:
    """Try each kind of shader that the device's traits allow, and name them. A wrong answer raises DeviceError."""
    checks = {"compute": _scales(device, "probe.plain", 64)}
    if device.traits.subgroup_size:
        checks["subgroups"] = _scales(device, "probe.subgroup", device.traits.subgroup_size)
        if device.traits.matrix_shape:
            checks["matrix units"] = _multiplies(device, device.traits.subgroup_size, *device.traits.matrix_shape)
    wrong = [name for name, passed in checks.items() if not passed]
    if wrong:
        raise DeviceError(f"{device.info.name} gave wrong answers for {', '.join(wrong)}. Update its driver.")
    return list(checks)


def _gives(device: Device, dispatch: Dispatch, inputs: list[np.ndarray], expected: np.ndarray) -> bool:
    spans = []
    for array in (np.zeros_like(expected), *inputs):
        spans.append(Span(device.allocate(array.nbytes), 0, array.nbytes))
        device.upload(spans[-1], array)
    device.record([dispatch._replace(bindings=spans)]).run()
    return device.download(spans[0]).tobytes() == expected.tobytes()


def _scales(device: Device, shader: str, width: int) -> bool:
    groups, scale = 4, 3
    source = np.arange(groups * width - 1, dtype=np.uint32)
    params = {"count": source.size, "scale": scale}
    dispatch = Dispatch("self-check", shader, {"WIDTH": width}, params, (), (groups, 1, 1))
    return _gives(device, dispatch, [source], source * scale)


def _multiplies(device: Device, width: int, m: int, n: int, k: int) -> bool:
    # Small whole numbers keep every product and sum exact.
    left = (np.arange(m * k) % 7).reshape(m, k).astype(np.float16)
    right = (np.arange(k * n) % 5).reshape(k, n).astype(np.float16)
    dispatch = Dispatch("self-check", "probe_matrix", {"WIDTH": width, "M": m, "N": n, "K": k}, {}, (), (1, 1, 1))
    return _gives(device, dispatch, [left, right], left.astype(np.float32) @ right.astype(np.float32))
