# Recurrent layers.

cdef extern from "recurrent/recurrent.hpp" nogil:
    cppclass Recurrence:
        i64 pitch, gates_pitch
        int gates()
    cppclass Forward "cpu::Forward":
        pass
    cppclass Backward "cpu::Backward":
        pass

    void cpu_sweep "cpu::sweep"[Cells](Recurrence, const Cells&, const float*, int, i64) except +


def recurrent(bint is_backward, sizes, buffers, weights):
    cdef Recurrence config
    cdef Forward forward
    cdef Backward backward
    cdef float* rows = floats(weights)
    fill_words(&config, sizeof(config), sizes)
    if is_backward:
        fill_words(&backward, sizeof(backward), buffers)
        with serial_blas(), nogil:
            cpu_sweep[Backward](config, backward, rows, 1, config.gates_pitch)
    else:
        fill_words(&forward, sizeof(forward), buffers)
        with serial_blas(), nogil:
            cpu_sweep[Forward](config, forward, rows, config.gates(), config.pitch)
