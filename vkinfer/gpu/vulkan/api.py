"""The raw Vulkan interface: loaded on first use, with helpers to fill structs and to check results."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from vkinfer.core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from vkinfer.gpu.vulkan.loader import open_loader

Handle: TypeAlias = Any
"""A Vulkan object, struct or array, as cffi holds it."""

_NEWER_STRUCTS = {
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": ("VkPhysicalDeviceVulkanMemoryModelFeatures", 1000141000),
}
"""Structs that the bindings do not know. Each takes the members of one with the same layout, and has its own sType."""

_loading = threading.Lock()


class _Library:
    """Vulkan's functions and constants, and cffi's `ffi`, as attributes that are loaded on first use.

    The `vulkan` package's own wrappers are not used: they are slow, and free structs that are still in use.
    """

    forked = False
    """True in a child whose parent had loaded Vulkan: the driver's threads and locks did not survive the fork."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("vk", "VK_", "ffi")):
            raise AttributeError(name)
        with _loading:  # Types from two loads would not mix.
            ffi, library = _load()
        value = ffi if name == "ffi" else getattr(library, name)
        setattr(self, name, value)
        return value


vk = _Library()


@functools.cache
def _load() -> tuple[Any, Any]:
    loaded = open_loader()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: setattr(vk, "forked", True))
    return loaded


def refuse_forked_child() -> None:
    """Raise in a forked child. Call this before taking any lock, since the parent may have held it when it forked."""
    if vk.forked:
        raise DeviceError(
            "Vulkan was in use when this process was forked, and its driver does not survive a fork. "
            'Start workers with multiprocessing.get_context("spawn"), or fork before the first use of vkinfer.'
        )


def check(result: int, action: str) -> None:
    """Raise the error that fits a failed VkResult. `action` completes "Could not ..."."""
    if result >= 0:
        return
    name = vk.ffi.typeof("VkResult").elements.get(result, f"VkResult {result}")
    message = f"Could not {action}: {name}."
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(
            f"{message} The driver dropped the device; create a new session to open it again. "
            "If it happens with large inputs, lower VKINFER_SUBMISSION_MS (100 by default)."
        )
    if result in (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_MEMORY_MAP_FAILED):
        raise OutOfMemoryError(f"{message} Close other sessions or programs, or use smaller inputs.")
    raise DeviceError(message)


@functools.cache
def _structure_types() -> dict[str, int]:
    members = vk.ffi.typeof("VkStructureType").relements
    return {name.removeprefix("VK_STRUCTURE_TYPE_").replace("_", ""): value for name, value in members.items()}


@functools.cache
def _field_types(name: str) -> dict[str, Any]:
    return {field: description.type for field, description in vk.ffi.typeof(name).fields}


def _to_c(value: Any, ctype: Any, owned: list[Any]) -> Any:
    if isinstance(value, str):
        value = vk.ffi.new("char[]", value.encode())
    elif isinstance(value, list) and ctype.kind == "pointer":
        items = [_to_c(item, ctype.item, owned) for item in value]
        value = vk.ffi.new(vk.ffi.getctype(ctype.item, "[]"), items) if items else vk.ffi.NULL
    elif ctype.kind == "struct" and isinstance(value, vk.ffi.CData):
        owned.append(value)
        return value[0]
    owned.append(value)
    return value


def struct(name: str, /, **fields: Any) -> Handle:
    """Point to a new struct with its sType set. Strings and lists become C arrays that live as long as it does."""
    name, own_type = _NEWER_STRUCTS.get(name, (name, None))
    types = _field_types(name)
    owned: list[Any] = []
    values = {field: _to_c(value, types[field], owned) for field, value in fields.items()}
    if "sType" in types:
        values["sType"] = own_type or _structure_types()[name.removeprefix("Vk").upper()]
    return vk.ffi.gc(vk.ffi.new(f"{name}*", values), lambda _: owned.clear())


def chain(*structs: Handle) -> Handle:
    """Link structs through pNext and return the first, or NULL. The caller keeps them all alive."""
    following = vk.ffi.NULL
    for item in reversed(structs):
        item.pNext = following
        following = item
    return following


def create(kind: str, device: Handle, /, **fields: Any) -> Handle:
    """Call vkCreate<kind> with a Vk<kind>CreateInfo of these fields."""
    handle = vk.ffi.new(f"Vk{kind}*")
    info = struct(f"Vk{kind}CreateInfo", **fields)
    check(getattr(vk, f"vkCreate{kind}")(device, info, vk.ffi.NULL, handle), f"create a Vk{kind}")
    return handle[0]


def query_list(item_type: str, function: Callable[..., int | None], *arguments: Any) -> Handle:
    """Ask for a count, then for that many items. The items live only as long as the array returned."""
    count = vk.ffi.new("uint32_t*")
    check(function(*arguments, count, vk.ffi.NULL) or 0, f"list each {item_type}")
    items = vk.ffi.new(f"{item_type}[]", count[0])
    if vk.ffi.typeof(item_type).kind == "struct":
        blank = struct(item_type)
        for index in range(count[0]):
            items[index] = blank[0]
    if count[0]:
        check(function(*arguments, count, items) or 0, f"list each {item_type}")
    return items if count[0] == len(items) else vk.ffi.new(f"{item_type}[]", list(items[0 : count[0]]))


def instance_function(instance: Handle, name: str) -> Any:
    """An extension's function, which the loader does not export, or None."""
    address = vk.vkGetInstanceProcAddr(instance, name.encode())
    return vk.ffi.cast(f"PFN_{name}", address) if address else None


def text(characters: Handle) -> str:
    return str(vk.ffi.string(characters).decode(errors="replace"))
