cimport cython
from evbus._bus.dispatcher cimport Taker
from evbus._subscribers.position cimport Position
from evbus._subscribers.steps cimport StepReached

cdef class Eta(Taker):
    cdef public object total_steps, pace_s
    cdef object _emit, _names, _marks
    cdef dict _breaks
    cdef Position _position
    cdef double _breaks_s, _second
    cdef long long _window, _seen, _first, _step, _far_past
    cdef int take(self, event) except -1
    @cython.locals(is_due=bint, is_last=bint)
    cdef _reach(self, StepReached event)
    cdef _mark(self, long long step, double time)
