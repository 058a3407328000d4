# Calls the loops that register themselves through registry.hpp.

from libcpp.map cimport map
from libcpp.string cimport string
from libcpp.vector cimport vector

cdef extern from "common/registry.hpp" nogil:
    cppclass Loop:
        void call "operator()"(const map[string, double]&, const Output&, const vector[void*]&) except +
    map[string, Loop]& registered_loops()


cdef class RegisteredLoop:
    """Holds a loop and its constants, and runs it when called with its buffers, its output and an epilogue."""

    cdef Loop loop
    cdef map[string, double] constants
    cdef readonly str __name__

    def __init__(self, str name, dict constants):
        if not registered_loops().count(name.encode()):
            raise LookupError(f"No CPU loop is registered as {name}. After adding a .cpp file, rebuild the extensions.")
        self.__name__, self.loop = name, registered_loops()[name.encode()]
        for key, value in constants.items():
            self.constants[key.encode()] = value

    def __call__(self, buffers, result, epilogue):
        cdef vector[void*] pointers
        for buffer in buffers:
            pointers.push_back(floats(buffer))
        cdef Output out = output_of(result, epilogue)
        with nogil:
            self.loop.call(self.constants, out, pointers)
