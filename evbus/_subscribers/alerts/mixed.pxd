cimport cython
from evbus._bus.compact cimport Logged, StepBegan
from evbus._bus.dispatcher cimport Taker
from evbus._values.packed cimport unpack
from evbus._values.points cimport Column, Series

cdef long long _NEAR_STEPS
cdef Py_ssize_t _MAX_CALLS

cdef class Mixed(Taker):
    cdef object _alert, _position
    cdef dict _first, _at_first, _went_back
    cdef list[Logged] _calls
    cdef long long[::1] _highest
    cdef set _reported
    cdef int take(self, event) except -1
    cdef int _begin_step(self, StepBegan event) except -1
    @cython.locals(column=Column, has_gone_back=cython.bint)
    cdef int _take_call(self, Logged event) except -1
    @cython.locals(series=Series)
    cdef _set_step(self, long long step)
    @cython.locals(names=list[Series])
    cdef _go_back(self, Logged event)
    cdef bint _starts_over(self, Column column, Logged event) except -1
    cdef bint _is_epoch(self, Series series, step) except -1
    cdef int _follow_calls(self, Logged event) except -1
    @cython.locals(call=Logged, column=Column)
    cdef _compare(self, Logged event)
