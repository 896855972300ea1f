"""What NVIDIA's driver says about itself and its GPUs."""

from __future__ import annotations

import ctypes

from marey.sources.gpu import locate
from marey.sources.gpu.library import Library

# Kineto's keys, with the driver's numbers for them. The last two are for working out occupancy.
ATTRIBUTES = {
    "computeMajor": 75,
    "computeMinor": 76,
    "maxThreadsPerBlock": 1,
    "maxThreadsPerMultiprocessor": 39,
    "regsPerBlock": 12,
    "warpSize": 10,
    "sharedMemPerBlock": 8,
    "numSms": 16,
    "regsPerMultiprocessor": 82,
    "sharedMemPerBlockOptin": 97,
    "sharedMemPerMultiprocessor": 81,
    "maxBlocksPerMultiprocessor": 106,
    "reservedSharedMemPerBlock": 111,
}


class Driver(Library):
    def __init__(self) -> None:
        super().__init__(locate.loaded("libcuda") or "libcuda.so.1")
        self.version = self.read("cuDriverGetVersion")

    def device_properties(self) -> list[dict[str, object]]:
        return [self._properties_of(index) for index in range(self.read("cuDeviceGetCount"))]

    def _properties_of(self, index: int) -> dict[str, object]:
        device, name = self.read("cuDeviceGet", index), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        properties: dict[str, object] = {
            "id": index,
            "name": name.value.decode(errors="replace"),
            "totalGlobalMem": self.read("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t),
        }
        for key, attribute in ATTRIBUTES.items():
            value = ctypes.c_int()
            if self.status_of("cuDeviceGetAttribute", ctypes.byref(value), attribute, device) == 0:
                properties[key] = value.value
        return properties
