"""Implements the views that integers and slices select.

Ops need contiguous operands, so any other view has a mirror: contiguous memory that holds no state of its own. Each op
gathers the elements into the mirror before it runs, and scatters them back if it has written there.
"""

from cpython.slice cimport PySlice_GetIndicesEx

from cudamat.kernels cimport arguments as k
from cudamat.matrix.functions cimport binary, is_real
from cudamat.matrix.storage cimport Transposition, matrix_on
from cudamat.runtime.memory cimport Memory, floats_in

from cudamat.ops import routines

ALL = slice(None)
IN_PLACE_ROUTINES = {
    k.ADD: "add_strided", k.SUBTRACT: "subtract_strided", k.MULTIPLY: "multiply_strided", k.DIVIDE: "divide_strided"
}


cdef class Slice:
    """Locates elements of the buffer `source`. Cell (i, j) is its element `first + i * down + j * across`."""

    @property
    def shape(self):
        return self.rows, self.columns

    cdef bint is_contiguous(self) noexcept:
        return (self.rows < 2 or self.down == 1) and (self.columns < 2 or self.across == self.rows)

    cpdef Slice part(self, rows, columns):
        """Returns the part that two slices select."""
        cdef Py_ssize_t top, left, stop, down, across, height, width
        PySlice_GetIndicesEx(rows, self.rows, &top, &stop, &down, &height)
        PySlice_GetIndicesEx(columns, self.columns, &left, &stop, &across, &width)
        cdef i64 first = self.first + top * self.down + left * self.across if height and width else 0
        return located(
            self.source, height, width, first, self.down * down * (height > 1), self.across * across * (width > 1)
        )

    cpdef Storage view(self, Storage whole, bint is_mirrored=False):
        """Returns the elements as a view of the matrix `whole`. With `is_mirrored`, it has a mirror in any case."""
        cdef Storage result = self.matrix(is_mirrored)
        result.sliceof, result._is_mask = getattr(whole, "sliceof", whole), whole._is_mask
        return result

    cdef Storage matrix(self, bint is_mirrored):
        cdef i64 count = self.rows * self.columns
        if self.is_contiguous() and not is_mirrored:
            offset = self.source.offset + 4 * self.first
            return matrix_on(floats_in(self.source.device, self.source.memory, offset, count), self.shape)
        self.mirror = self.source.device.floats(count)
        cdef Memory alias = Memory(self.source.device.pool, self.mirror.nbytes)
        alias.place(self.mirror.memory, 0)
        alias.origin = self
        return matrix_on(floats_in(self.source.device, alias, 0, count), self.shape)

    def new_mirror(self):
        """Returns the memory of another mirror of these elements."""
        return self.part(ALL, ALL).matrix(True)._buffer.memory

    def gather(self, Buffer part):
        """Fills a part of the mirror."""
        routines.load(part.device, "scatter_strided")  # Other threads run while it compiles, and may gather again.
        for shape, block, strides in self.blocks(part):
            routines.run("gather_strided", shape, self.source, block, strides, None, None)

    def scatter(self, Buffer part):
        """Writes a part of the mirror back. The rest is stale if the op also wrote through another view."""
        to = self.source.unshared()  # If the source is a mirror too, it may hold another output of the op.
        for shape, block, strides in self.blocks(part):
            routines.run("scatter_strided", shape, block, 0, to, strides, None, None)

    def blocks(self, Buffer part):
        """Splits a part of the mirror into up to three rectangles. Returns the shape, memory and strides of each."""
        cdef i64 start = part.offset // 4, stop = start + part.length, top, left, height, width
        result = []
        while start < stop:
            top, left = start % self.rows, start // self.rows
            height = min(self.rows - top, stop - start)
            width = (stop - start) // height if height == self.rows else 1
            block = floats_in(part.device, self.mirror.memory, 4 * start, height * width)
            first = self.first + top * self.down + left * self.across
            result.append(((height, width), block, (first, self.down, self.across)))
            start += height * width
        return result

    @property
    def strides(self):
        return self.first, self.down, self.across

    cpdef bint coincides(self, other) except -1:
        """Returns whether `other` is a matrix of these very elements."""
        if not isinstance(other, Storage) or (<Storage>other)._transposed:
            return False
        cdef Slice own = slice_of(other)
        return (
            own.source.memory is self.source.memory
            and own.source.offset + 4 * own.first == self.source.offset + 4 * self.first
            and own.rows == self.rows and (self.rows < 2 or own.down == self.down)
            and own.columns == self.columns and (self.columns < 2 or own.across == self.across)
        )

    cpdef bint try_apply(self, int formula, value) except -1:
        """Assigns, or does arithmetic in place, in one pass. Returns False if `value` needs broadcasting."""
        cdef Storage matrix = value if isinstance(value, Storage) else None
        if not (is_real(value) if matrix is None else matrix.shape == self.shape and not matrix._transposed):
            return False
        if formula == k.ASSIGN and self.coincides(value):  # Python ends `m[key] += 1` with this assignment.
            return True
        if self.is_contiguous():
            binary(formula, self.matrix(False), value, None)
            return True
        if matrix is not None:
            matrix.expect(matrix_on(self.source, self.shape), self.rows, self.columns)  # This checks the device.
        operands = *((None, value) if matrix is None else (matrix._buffer, 0)), self.source, self.strides
        if formula == k.ASSIGN:
            routines.run("scatter_strided", self.shape, *operands, None, None)
        else:
            routines.run(IN_PLACE_ROUTINES[formula], self.shape, *operands)
        return True

    def assign(self, value):
        """Assigns a number, or a matrix of this shape. Returns False for anything else."""
        return self.try_apply(k.ASSIGN, value)


cdef Slice located(Buffer source, i64 rows, i64 columns, i64 first, i64 down, i64 across):
    cdef Slice result = Slice.__new__(Slice)
    result.source, result.rows, result.columns = source, rows, columns
    result.first, result.down, result.across = first, down, across
    return result


cpdef Slice slice_of(matrix):
    """Returns where the elements of a matrix or its `T` are."""
    cdef Slice own
    if isinstance(matrix, Transposition):
        own = slice_of(matrix.T)
        return located(own.source, own.columns, own.rows, own.first, own.across, own.down)
    cdef Storage x = matrix
    x.refuse_transposed()
    x.data()
    own = x._buffer.memory.origin
    if own is not None and own.rows == x.rows and own.columns == x.columns:
        return own
    return located(x._buffer, x.rows, x.columns, 0, 1, x.rows)


cdef Slice try_slices(Storage x, key):
    """Returns the selected elements if the key is one or two slices of a matrix with two axes, and otherwise None."""
    if x._is_vector:
        return None
    if type(key) is slice:
        return slice_of(x).part(key, ALL)
    if type(key) is tuple and len(key) == 2 and type(key[0]) is slice and type(key[1]) is slice:
        return slice_of(x).part(key[0], key[1])
    return None
