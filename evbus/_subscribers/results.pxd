cimport cython
from evbus._bus.compact cimport BatchEnded, Logged, LoopInfo
from evbus._values.points cimport Point

@cython.final
cdef class Results:
    cdef LoopInfo _unweighed
    cpdef add(self, Logged event)
    cpdef weigh(self, BatchEnded event)
