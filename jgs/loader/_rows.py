"""Reads a batch's rows of a field, into memory that an earlier batch has given back.

New memory would cost a page fault for every few rows, and page faults do not run in parallel.
"""

import collections
import ctypes
import math
import weakref
from typing import Any

import jax
import numpy as np

# On a CPU, JAX reads an array in place if it starts at a multiple of this many bytes.
_ALIGNMENT = 64


class RowReader:
    """Reads rows of `array`. Once nothing refers to a result, its buffer is kept as one of the `spares`."""

    def __init__(self, array: np.ndarray, spares: int, device: Any) -> None:
        self._array, self._spares = array, collections.deque[np.ndarray](maxlen=spares)
        self._device = device

    def at(self, nodes: np.ndarray) -> np.ndarray:
        """The nodes' rows, with zeros for padding."""
        array, shape = self._array, (len(nodes), *self._array.shape[1:])
        rows = self._lend(math.prod(shape) * array.itemsize).view(array.dtype).reshape(shape)
        if array.flags.c_contiguous and array.flags.aligned and len(array):
            array.take(nodes, axis=0, out=rows, mode="clip")
        else:  # `take` would copy the whole array first.
            exists = nodes >= 0
            ids = nodes[exists]
            rows[exists] = array[ids]
        rows[nodes < 0] = 0
        return rows

    def _lend(self, size: int) -> np.ndarray:
        try:
            buffer = self._spares.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < size + _ALIGNMENT:
            # The shapes of most batches are within a sixteenth of each other.
            buffer = _allocate(size + size // 16 + _ALIGNMENT, self._device)
        # Views of `lent` must keep it alive. Without the memoryview, NumPy would make `buffer` their base.
        lent = np.asarray(buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].data)
        weakref.finalize(lent, self._spares.append, buffer)
        return lent


def _allocate(size: int, device: Any) -> np.ndarray:
    """Bytes on the host. A GPU reads pinned memory directly, and any other through a copy."""
    if device is None or device.platform != "gpu":
        return np.empty(size, np.uint8)
    sharding = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
    pinned = jax.device_put(np.zeros(size, np.uint8), sharding).block_until_ready()
    memory: Any = (ctypes.c_uint8 * size).from_address(pinned.unsafe_buffer_pointer())
    memory.owner = pinned
    return np.frombuffer(memory, np.uint8)
