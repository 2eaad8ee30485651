cimport cython
from evbus._bus.compact cimport Logged
from evbus._bus.dispatcher cimport Taker
from evbus._values.packed cimport doubles
from evbus._values.points cimport Column

@cython.final
cdef class Result:
    cdef Column column
    cdef long long step, cell, steps
    cdef double value
    cdef bint is_watched, is_single

cdef class Averaged(Taker):
    cdef object _alert
    cdef list[Result] _results
    cdef list _unwatched
    cdef bint _has_cells
    cdef long long _cell
    cdef int take(self, event) except -1
    @cython.locals(is_skipped=bint)
    cdef int _take_call(self, Logged event) except -1
    @cython.locals(result=Result, place=Py_ssize_t, doubled=list, has_results=bint)
    cdef int _add(self, list[Column] columns, bytes packed, long long step) except -1
    @cython.locals(result=Result)
    cdef Result _find(self, Column column)
    @cython.locals(result=Result)
    cpdef _set_step(self, event)
