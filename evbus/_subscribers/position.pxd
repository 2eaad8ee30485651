cimport cython
from evbus._bus.compact cimport LoopInfo

@cython.final
cdef class Position:
    cdef public long long step, current
    cdef public bint in_step, is_counted, was_set_back, has_ended
    cdef public LoopInfo training
    cdef readonly dict passes
    cpdef long long stride(self) noexcept
