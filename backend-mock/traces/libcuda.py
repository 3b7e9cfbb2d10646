"""The part of `cuda.h` that the recorder needs, for a 64-bit little-endian host."""

from __future__ import annotations

import ctypes as c

NON_BLOCKING = 1
PORTABLE_AND_MAPPED = 3
DISABLE_TIMING = 2
RECORD_EXTERNAL = 1
NODE_TYPE_EVENT_RECORD = 7
CAPTURE_MODE_RELAXED = 2
USE_NODE_PRIORITY = 8
ATTRIBUTE_PRIORITY = 8
MEMORYTYPE_UNIFIED = 4
RESOURCE_TYPE_SM = 1
GREEN_CTX_DEFAULT_STREAM = 1

# `CUgraphEdgeData`: from the programmatic port, to the default one, of the programmatic type.
PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])

# `CUdevResource`, which is opaque here, with room to grow.
Resource = c.c_uint64 * 64


class KernelParams(c.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = (
        ("function", c.c_void_p),
        ("blocks", c.c_uint * 3),
        ("threads", c.c_uint * 3),
        ("shared_memory", c.c_uint),
        ("arguments", c.c_void_p),
        ("unused", c.c_void_p * 3),
    )


class CopySide(c.Structure):
    """The `src` or the `dst` fields of `CUDA_MEMCPY3D_v2`."""

    _fields_ = (
        ("origin", c.c_size_t * 4),
        ("memory_type", c.c_uint),
        ("host", c.c_void_p),
        ("address", c.c_uint64),
        ("unused", c.c_size_t * 4),
    )


class CopyParams(c.Structure):
    """`CUDA_MEMCPY3D_v2`."""

    _fields_ = (
        ("source", CopySide),
        ("target", CopySide),
        ("width", c.c_size_t),
        ("height", c.c_size_t),
        ("depth", c.c_size_t),
    )


class FillParams(c.Structure):
    """`CUDA_MEMSET_NODE_PARAMS_v1`."""

    _fields_ = (
        ("address", c.c_uint64),
        ("pitch", c.c_size_t),
        ("value", c.c_uint),
        ("element_size", c.c_uint),
        ("width", c.c_size_t),
        ("height", c.c_size_t),
    )


def unified(address: int) -> CopySide:
    return CopySide(memory_type=MEMORYTYPE_UNIFIED, address=address)


def words(*values: int) -> c.Array[c.c_uint64]:
    """An array of handles or pointers, or a structure that has only those."""
    return (c.c_uint64 * len(values))(*values)


class DriverError(Exception):
    """A failed call. Its arguments are the function and the error's name."""

    @property
    def name(self) -> str:
        return str(self.args[1])


class Driver:
    def __init__(self) -> None:
        self.library = c.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: object) -> None:
        # An integer is passed as a whole word, of which a narrower parameter reads the low part.
        widened = [
            c.c_int64(value) if isinstance(value, int) else value for value in arguments
        ]
        if code := getattr(self.library, function)(*widened):
            text = c.c_char_p()
            self.library.cuGetErrorName(code, c.byref(text))
            name = (
                text.value.decode().removeprefix("CUDA_ERROR_")
                if text.value
                else str(code)
            )
            raise DriverError(function, name)

    def output(self, function: str, *arguments: object) -> int:
        """Calls a function whose first parameter receives a handle or an address."""
        result = c.c_uint64()
        self.call(function, c.byref(result), *arguments)
        return result.value
