"""A second client of CUPTI, which does what Kineto does with it."""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, byref, c_size_t, c_uint32, c_void_p

_CONCURRENT_KERNEL = 10
_CORRELATION_OFFSET = 92
_BUFFER_BYTES = 1 << 16

_Request = CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Complete = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class OtherProfiler:
    def __init__(self):
        self.cupti = ctypes.CDLL(os.environ["MAREY_CUPTI_LIBRARY"])
        self.correlations = []
        self.foreign_buffers = 0
        self._buffers = {}
        self._callbacks = _Request(self._lend), _Complete(self._take_back)

    def use_raw_ticks(self):
        self.cupti.cuptiActivityRegisterTimestampCallback(self.cupti.simulated_raw_ticks)

    def start(self):
        self.cupti.cuptiActivityRegisterCallbacks(*self._callbacks)
        self.cupti.cuptiActivityEnable(_CONCURRENT_KERNEL)

    def flush(self, is_forced=False):
        self.cupti.cuptiActivityFlushAll(int(is_forced))

    def stop(self):
        self.cupti.cuptiActivityDisable(_CONCURRENT_KERNEL)
        self.flush(is_forced=True)

    def _lend(self, address, size, most_records):
        buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
        self._buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _take_back(self, context, stream, address, size, used):
        if address not in self._buffers:
            self.foreign_buffers += 1
            return
        record = c_void_p()
        step = self.cupti.cuptiActivityGetNextRecord
        while step(c_void_p(address), c_size_t(used), byref(record)) == 0:
            if c_uint32.from_address(record.value).value == _CONCURRENT_KERNEL:
                correlation = c_uint32.from_address(record.value + _CORRELATION_OFFSET)
                self.correlations.append(correlation.value)
        del self._buffers[address]
