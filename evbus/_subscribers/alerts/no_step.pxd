from evbus._bus.compact cimport Compact, Logged, SpanEnded, StepBegan
from evbus._bus.dispatcher cimport Taker

cdef Py_ssize_t _FIRST_CALLS

cdef class NoStep(Taker):
    cdef object _alert, _repeats
    cdef bint _is_settled
    cdef list _named
    cdef Py_ssize_t _first_calls
    cdef set _early
    cdef int take(self, event) except -1
    cdef _look(self, Compact event)
