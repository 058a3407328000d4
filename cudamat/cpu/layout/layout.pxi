# Ops that only move values.

from libcpp.vector cimport vector

cdef extern from "layout/layout.hpp" nogil:
    struct Rearrangement:
        int move, h, w, pitch, p, q, run, is_sum, frames, stacks, size, stride, padding
    struct Piece "cpu::Piece":
        const float* source
        int source_channels, first, count

    void cpu_assemble "cpu::assemble"(const vector[Piece]&, const Output&) except +
    void cpu_rearrange "cpu::rearrange"(
        Rearrangement, const float*, const int*, float, const float*, i64, const Output&) except +


def assemble(pieces, result, epilogue):
    cdef vector[Piece] runs
    cdef Piece run
    for source, first, count in pieces:
        run.source, run.source_channels = floats(source), source.pitch if source else 0
        run.first, run.count = first, count
        runs.push_back(run)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_assemble(runs, out)


def rearrange(Rearrangement how, x, table, float fill, factors, i64 factor_pixels, result, epilogue):
    cdef float* inputs = floats(x)
    cdef int* offsets = <int*>floats(table)
    cdef float* multipliers = floats(factors)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_rearrange(how, inputs, offsets, fill, multipliers, factor_pixels, out)
