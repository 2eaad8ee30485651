from evbus._bus.compact cimport BatchEnded, Logged, LoopInfo
from evbus._bus.dispatcher cimport Taker

cdef class Results(Taker):
    cdef LoopInfo _unweighed
    cdef take(self, event)
    cdef _weigh(self, BatchEnded event)
    cdef _add(self, Logged event)
