# cython: boundscheck=False, wraparound=False
"""Calls stat on many files without holding the GIL. A thread that loops over `os.stat` retakes it for each file."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t

import os

import numpy as np

cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <sys/stat.h>

    #if defined(_WIN32)
    #define NANOSECONDS(status, kind) (status.st_##kind##time * INT64_C(1000000000))
    #elif defined(__APPLE__)
    #define NANOSECONDS(status, kind) \\
      (status.st_##kind##timespec.tv_sec * UINT64_C(1000000000) + status.st_##kind##timespec.tv_nsec)
    #else
    #define NANOSECONDS(status, kind) \\
      (status.st_##kind##tim.tv_sec * UINT64_C(1000000000) + status.st_##kind##tim.tv_nsec)
    #endif

    static void read_status(const char* path, int64_t* fields) {
      struct stat status;
      if (stat(path, &status)) return;
      fields[0] = status.st_size;
      fields[1] = NANOSECONDS(status, m);
      fields[2] = NANOSECONDS(status, c);
      fields[3] = status.st_ino;
    }
    """
    void read_status(const char* path, int64_t* fields)

SIZE, MODIFIED, CHANGED, INODE = range(4)


def file_statuses(paths):
    """Returns a row for each file: its size, its mtime and ctime in nanoseconds, and its inode; or -1 throughout."""
    cdef Py_ssize_t at, count = len(paths)
    statuses = np.full((count, 4), -1, np.int64)
    cdef int64_t[:, ::1] rows = statuses
    cdef list names = [_encoded(path) for path in paths]
    cdef const char** pointers = <const char**>PyMem_Malloc(count * sizeof(char*))
    if not pointers:
        raise MemoryError
    for at in range(count):
        pointers[at] = <bytes>names[at]
    with nogil:
        for at in range(count):
            read_status(pointers[at], &rows[at, 0])
    PyMem_Free(pointers)
    return statuses


cdef bytes _encoded(str path):
    try:
        return path.encode("ascii")
    except UnicodeError:
        try:
            return os.fsencode(path)
        except UnicodeError:  # No file can have this name.
            return b""
