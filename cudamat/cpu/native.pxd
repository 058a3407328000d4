# The declarations of parallel.hpp, thread_team.hpp, matrix.hpp and routine_list.hpp.

from libcpp.map cimport map
from libcpp.string cimport string

from cudamat.kernels.arguments cimport Block, Call, Elementwise, LocalNorm, Gemm, Reduction

cdef extern from "common/parallel.hpp" nogil:
    ctypedef void* Sgemm
    int thread_count
    Sgemm sgemm

cdef extern from "common/thread_team.hpp":
    void run_team "ThreadTeam::run"(int, void (*)(void*) noexcept, void*) except +

cdef extern from "matrix/matrix.hpp" namespace "cpu" nogil:
    void elementwise(int, int, const Elementwise&) except +
    void reduce(int, const Reduction&) except +
    void copy_block(const Block&) except +
    void gemm(const Gemm&) except +
    void local_norm(const LocalNorm&) except +

cdef extern from "routines/routine_list.hpp" namespace "cpu" nogil:
    cppclass Routine:
        string file, signature
        bint by_teams
        void run(const Call&) except +
    map[string, Routine]& listed_routines()
