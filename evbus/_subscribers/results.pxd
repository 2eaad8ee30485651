from evbus._bus.compact cimport BatchEnded, Logged, LoopInfo
from evbus._bus.dispatcher cimport Taker

cdef class Results(Taker):
    cdef LoopInfo _unweighed
    cdef int take(self, event) except -1
    cdef int _weigh(self, BatchEnded event) except -1
    cdef _add(self, Logged event)
