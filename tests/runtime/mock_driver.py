"""Stands in for libcuda below NVIDIA's real bindings, so that they check our calls without a GPU. No kernel runs.

Like the real driver, it offers no function that is newer than its version, keeps a stack of contexts for each thread,
refuses work outside a context, and refuses everything after a fork. Install it in a process of its own.
"""

import ctypes
import itertools
import os
import threading
from ctypes import c_char_p, c_float, c_int, c_size_t

# Compiled as libcuda.so.1. The bindings look up every other function through the first one.
SHIM = """
int (*look_up)(const char*, void**, int, long, int*), version;
int cuGetProcAddress_v2(const char* name, void** function, int wanted, long flags, int* status) {
  return look_up(name, function, wanted, flags, status);
}
int cuDriverGetVersion(int* result) { *result = version; return 0; }
"""
INVALID_VALUE, NOT_INITIALIZED, INVALID_CONTEXT = 1, 3, 201
PRIMARY, TOTAL_BYTES, FREE_BYTES = 0x1000, 1 << 40, 1 << 20
MULTIPROCESSORS, TEXTURE_ALIGNMENT, INTEGRATED, MAJOR, MINOR, SHARED_BYTES = 16, 14, 18, 75, 76, 97
WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuGet", "cuCtxPush", "cuCtxGetCurrent")
HANDLE_ARGUMENTS = {  # The argument through which a function returns a new handle.
    **dict.fromkeys(("cuStreamCreate", "cuStreamCreateWithPriority", "cuEventCreate", "cuTexObjectCreate"), 0),
    **dict.fromkeys(("cuGraphCreate", "cuGraphAddKernelNode", "cuGraphAddChildGraphNode", "cuMemAlloc"), 0),
    **dict.fromkeys(("cuGraphInstantiateWithFlags", "cuModuleLoadData", "cuModuleGetFunction"), 0),
    **{"cuStreamEndCapture": 1, "cuLinkCreate": 3},
}
Function = ctypes.CFUNCTYPE(c_int, *[c_size_t] * 6)  # Six registers hold all the arguments that the mock reads.


def put(address, value, c_type=c_size_t):
    c_type.from_address(address).value = value


class MockDriver:
    """Offers two GPUs. `called` maps each function that was called to the CUDA version that it was requested for."""

    def __init__(self, shim, version, capability=90, is_integrated=False):
        self.version, self.called, self._kept, self._pid = version, {}, [], None
        self._threads, self._handles = threading.local(), itertools.count(1 << 32, 1 << 32)
        self._attributes = {MAJOR: capability // 10, MINOR: capability % 10, INTEGRATED: is_integrated}
        self._attributes |= {MULTIPROCESSORS: 132, SHARED_BYTES: 227 << 10, TEXTURE_ALIGNMENT: 512}
        library = ctypes.CDLL(shim)
        c_int.in_dll(library, "version").value = version
        c_size_t.in_dll(library, "look_up").value = self._address_of(self.cuGetProcAddress)

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [])

    def _address_of(self, function):
        self._kept.append(callback := Function(lambda *arguments: function(*arguments) or 0))
        return ctypes.cast(callback, ctypes.c_void_p).value

    def _call(self, name, wanted, arguments):
        self.called[name] = wanted
        if name == "cuInit":
            self._pid = self._pid or os.getpid()
        if self._pid != os.getpid() and not name.startswith(("cuGet", "cuDriver")):
            return NOT_INITIALIZED
        if not name.startswith(WITHOUT_CONTEXT) and not (self.contexts and self.contexts[-1] in (PRIMARY, PRIMARY + 1)):
            return INVALID_CONTEXT
        if name in HANDLE_ARGUMENTS:
            put(arguments[HANDLE_ARGUMENTS[name]], next(self._handles))
        return getattr(self, name)(*arguments) if hasattr(self, name) else 0

    def _bytes(self, content):
        self._kept.append(buffer := ctypes.create_string_buffer(content))
        return ctypes.addressof(buffer)

    def cuGetProcAddress(self, text, result, wanted, flags, status, *_):
        name, wanted = c_char_p(text).value.decode(), c_int(wanted).value
        if wanted > self.version:
            return INVALID_VALUE
        if status:
            put(status, 0, c_int)
        put(result, self._address_of(lambda *arguments: self._call(name, wanted, arguments)))

    def cuGetErrorString(self, status, result, *_):
        put(result, self._bytes(b"mock error"))

    def cuDriverGetVersion(self, result, *_):
        put(result, self.version, c_int)

    def cuDeviceGetCount(self, result, *_):
        put(result, 2, c_int)

    def cuDeviceGet(self, result, index, *_):
        put(result, index, c_int)

    def cuDeviceGetName(self, result, *_):
        ctypes.memmove(result, b"Mock\0", 5)

    def cuDeviceGetAttribute(self, result, attribute, *_):
        put(result, self._attributes[c_int(attribute).value], c_int)

    def cuDeviceTotalMem(self, result, *_):
        put(result, TOTAL_BYTES)

    cuDeviceGetTexture1DLinearMaxWidth = cuDeviceTotalMem

    def cuDevicePrimaryCtxRetain(self, result, device, *_):
        put(result, PRIMARY + c_int(device).value)

    def cuCtxPushCurrent(self, context, *_):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, result, *_):
        put(result, self.contexts.pop())

    def cuMemGetInfo(self, free, total, *_):
        put(free, FREE_BYTES)
        put(total, TOTAL_BYTES)

    def cuMemAllocHost(self, result, nbytes, *_):
        put(result, self._bytes(nbytes))

    def cuEventElapsedTime(self, result, *_):
        put(result, 1.0, c_float)

    def cuLinkComplete(self, linker, result, nbytes, *_):
        put(result, self._bytes(b"cubin"))
        put(nbytes, 5)
