"""Switches the Khronos validation layer on, and passes its messages to `vkinfer.gpu.debug`."""

import os

from vkinfer.gpu.debug import is_required, messages
from vkinfer.gpu.vulkan.api import Handle, check, instance_function, struct, text, vk

LAYER = "VK_LAYER_KHRONOS_validation"

_callbacks: list[Handle] = []
"""Keeps the callbacks alive for as long as the layer may call them."""


def is_requested() -> bool:
    """Tell whether the environment asks for the layer, through vkinfer's variable or the loader's."""
    return is_required() or LAYER in os.environ.get("VK_INSTANCE_LAYERS", "")


def layer_settings() -> Handle:
    """Settings to chain to the instance's create info."""
    # By default the layer goes quiet after ten messages of a kind, which would hide later faults.
    switches = {"enable_message_limit": False}
    if is_required():
        switches |= {"validate_sync": True, "syncval_shader_accesses_heuristic": True}
    settings = [
        struct(
            "VkLayerSettingEXT",
            pLayerName=LAYER,
            pSettingName=name,
            type=vk.VK_LAYER_SETTING_TYPE_BOOL32_EXT,
            valueCount=1,
            pValues=vk.ffi.new("VkBool32*", value),
        )
        for name, value in switches.items()
    ]
    return struct("VkLayerSettingsCreateInfoEXT", settingCount=len(settings), pSettings=settings)


def _collect(severity: int, kinds: int, data: Handle, user_data: Handle) -> int:
    messages.append(f"{text(data.pMessageIdName) if data.pMessageIdName else 'message'}: {text(data.pMessage)}")
    return 0


def attach_messenger(instance: Handle) -> None:
    callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", _collect)
    info = struct(
        "VkDebugUtilsMessengerCreateInfoEXT",
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        # General messages are the loader's remarks on how the machine is set up, not on our use of Vulkan.
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=callback,
    )
    create_messenger = instance_function(instance, "vkCreateDebugUtilsMessengerEXT")
    messenger = vk.ffi.new("VkDebugUtilsMessengerEXT*")
    check(create_messenger(instance, info, vk.ffi.NULL, messenger), "listen to the validation layer")
    _callbacks.append(callback)
