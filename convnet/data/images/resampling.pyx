"""Scales part of an image as Pillow does, but faster. See `resampling.hpp`."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize

cdef extern from "resampling.hpp" nogil:
    void c_scale "resampling::scale"(
        const unsigned char*, bint, int, int, const double*, int, int, int, unsigned char*
    ) except +

REACHES = {"BILINEAR": 1, "BICUBIC": 2, "LANCZOS": 3}  # in pixels to a side, before any shrinking


def scale(bytes pixels, source_size, box, size, interpolation):
    """From a byte or four bytes a pixel, to one plane or three. Sizes and the box are given as to Pillow."""
    cdef int width = source_size[0], height = source_size[1], across = size[0], down = size[1]
    cdef int reach = REACHES[interpolation]
    cdef double[4] edges = box
    cdef bint is_grey = len(pixels) == <long long>width * height
    is_inside = 0 <= edges[0] < edges[2] <= width and 0 <= edges[1] < edges[3] <= height
    if not is_inside or min(across, down) < 1 or not (is_grey or len(pixels) == 4 * <long long>width * height):
        raise ValueError(f"cannot scale {box} of {source_size} to {size}")
    planes = PyBytes_FromStringAndSize(NULL, <Py_ssize_t>across * down * (1 if is_grey else 3))
    cdef const unsigned char* source = pixels
    cdef unsigned char* out = <unsigned char*>PyBytes_AS_STRING(planes)
    with nogil:
        c_scale(source, is_grey, width, height, edges, across, down, reach, out)
    return planes
