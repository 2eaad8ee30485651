cimport cython
from evbus._bus.compact cimport Logged
from evbus._bus.dispatcher cimport Taker
from evbus._values.packed cimport unpack

@cython.final
cdef class Result:
    cdef object name
    cdef long long step, cell, steps
    cdef double value
    cdef bint is_single, is_reported

cdef class Averaged(Taker):
    cdef object _alert
    cdef dict[object, Result] _results
    cdef list _others
    cdef long long _cell
    cdef Result _find(self, column)
    cdef int take(self, event) except -1
    cdef _take_call(self, Logged event)
    @cython.locals(result=Result)
    cdef _look(self, Logged event)
    @cython.locals(result=Result)
    cpdef _set_step(self, event)
