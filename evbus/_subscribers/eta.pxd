cimport cython
from evbus._subscribers.steps cimport StepReached

@cython.final
cdef class Eta:
    cdef public object total_steps, pace_s
    cdef object _emit, _series, _marks
    cdef dict _breaks
    cdef double _breaks_s, _second
    cdef long long _window, _seen, _first, _step
    cpdef _reach(self, StepReached event)
    cdef _mark(self, long long step, double time)
