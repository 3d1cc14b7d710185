"""Finds this machine's Vulkan device, and describes the software one that is installed where there is none."""

from __future__ import annotations

import ctypes
import functools
import struct

from nnrepro.runners.interface import Program

LAVAPIPE = Program(
    ["mesa-lavapipe>=26", "libvulkan-loader"],
    {
        "VK_DRIVER_FILES": "{prefix}/share/vulkan/icd.d",
        "LD_LIBRARY_PATH": "{prefix}/lib",
        "MESA_SHADER_CACHE_DISABLE": "true",
    },
)
"""Mesa's Vulkan driver for the CPU."""

# These follow vulkan_core.h.
_INSTANCE_CREATE_INFO = struct.pack("I60x", 1)
_TYPE_AND_NAME = struct.Struct("16xI256s")
_PROPERTIES_BYTES = 1024
_TYPE_CPU = 4


@functools.lru_cache(maxsize=None)
def _first_device() -> tuple[int, str] | None:
    """Return the type and name of the device that programs get by default. The loader lists GPUs first."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(_INSTANCE_CREATE_INFO, None, ctypes.byref(instance)) != 0:
        return None
    try:
        device = ctypes.c_void_p()
        vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(ctypes.c_uint32(1)), ctypes.byref(device))
        if not device:
            return None
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        vulkan.vkGetPhysicalDeviceProperties(device, properties)
    finally:
        vulkan.vkDestroyInstance(instance, None)
    kind, name = _TYPE_AND_NAME.unpack_from(properties)
    return kind, name.partition(b"\0")[0].decode()


def has_vulkan_gpu() -> bool:
    device = _first_device()
    return device is not None and device[0] != _TYPE_CPU


def software_device() -> str:
    """Name the default device if it is software, and return "" if it is a GPU."""
    device = _first_device()
    if device is None or has_vulkan_gpu():
        return ""
    # Lavapipe goes by the name of the renderer under it, followed by versions.
    return "Mesa's lavapipe" if device[1].startswith("llvmpipe") else device[1]
