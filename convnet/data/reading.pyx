# cython: boundscheck=False, wraparound=False
"""Reads many places of a file without the GIL, so that several threads can keep a GPU fed."""

cdef extern from * nogil:
    """
    #include <errno.h>
    #ifdef _WIN32
    static long long read_at(int, char*, long long, long long) { return errno = ENOSYS, -1; }
    #else
    #include <unistd.h>
    #define read_at pread
    #endif
    """
    long long read_at(int, char*, long long, long long)
    int errno, EINTR


def read_rows(int descriptor, const long long[::1] offsets, unsigned char[:, ::1] out):
    """Fills each row of `out` from its offset, neighbours at once. Returns whether all could be read."""
    cdef long long first = 0, end, done = 0, wanted = 0, count, width = out.shape[1], rows = out.shape[0]
    if offsets.shape[0] != rows:
        raise ValueError("Each row needs one offset.")
    with nogil:
        while first < rows and done == wanted:
            end = first + 1
            while end < rows and offsets[end] == offsets[end - 1] + width:
                end += 1
            done, wanted = 0, (end - first) * width
            while done < wanted:
                count = read_at(descriptor, <char*>&out[first, 0] + done, wanted - done, offsets[first] + done)
                if count > 0:
                    done += count
                elif count == 0 or errno != EINTR:
                    break
            first = end
    return done == wanted
