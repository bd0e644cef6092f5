"""Small computations with known answers, to tell a working driver from one that merely opens."""

import numpy as np

from vkinfer.core.errors import DeviceError
from vkinfer.core.shapes import ceil_div
from vkinfer.gpu.device import Device
from vkinfer.gpu.submission.commands import Dispatch, Span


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


def has_known_fragments(device: Device) -> bool:
    """Tell whether cooperative matrices have the layout that shaders/glsl/common/fragment_layout.glsl assumes."""
    if (device.traits.matrix_shape, device.traits.subgroup_size) != ((16, 16, 16), 32):
        return False
    lane, element = np.ogrid[:32, :8]
    line, along = lane // 4 + element // 4 * 8, lane % 4 * 2 + element // 2 % 2 * 8 + element % 2
    try:
        positions = fragment_layout(device)
    except DeviceError:  # The kernels that need no known layout may still work, and raise their own errors if not.
        return False
    return bool((positions[..., :8] == line * 16 + along).all() and (positions[..., 8:] == -1).all())


def fragment_layout(device: Device) -> np.ndarray:
    """Probe which elements of a cooperative matrix each lane holds.

    The result is indexed by the matrix (left operand, right operand, accumulator), the lane and the lane's element.
    Each entry is that element's index in the matrix, counted line by line, or -1 past the lane's last element.
    """
    assert device.traits.matrix_shape is not None
    assert device.traits.subgroup_size is not None
    (m, n, k), width = device.traits.matrix_shape, device.traits.subgroup_size
    indices = np.arange(max(m * k, k * n, m * n), dtype=np.float32)
    max_elements = 2 * ceil_div(indices.size, width)
    constants = {"WIDTH": width, "MAX_ELEMENTS": max_elements, "COOPMAT_M": m, "COOPMAT_N": n, "COOPMAT_K": k}
    dispatch = Dispatch("self-check", "probe_fragments", constants, {}, (), (1, 1, 1))
    return _result(
        device, dispatch, np.full((3, width, max_elements), -1, np.float32), [indices.astype(np.float16), indices]
    )


def _result(device: Device, dispatch: Dispatch, output: np.ndarray, inputs: list[np.ndarray]) -> np.ndarray:
    spans = []
    for array in (output, *inputs):
        spans.append(Span(device.allocate(array.nbytes), 0, array.nbytes))
        device.upload(spans[-1], array)
    device.record([dispatch._replace(bindings=spans)]).run()
    return device.download(spans[0]).view(output.dtype).reshape(output.shape)


def _gives(device: Device, dispatch: Dispatch, inputs: list[np.ndarray], expected: np.ndarray) -> bool:
    return _result(device, dispatch, np.zeros_like(expected), inputs).tobytes() == expected.tobytes()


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
