cimport cython
from cpython.contextvars cimport get_value
from evbus._bus.compact cimport SpanEnded, stamp
from evbus._loop.loop cimport Loop, Scope, current, own_scope
from evbus._loop.state cimport RunState, Timeline
from evbus._values.names cimport Prefix
from evbus._values.points cimport Series

cdef extern from "Python.h":
    object set_value "PyContextVar_Set" (object variable, object value)

cdef object _newest

@cython.final
cdef class OpenSpan:
    cdef readonly str name
    cdef readonly OpenSpan outer
    cdef readonly bint is_open, is_pause, is_repeat
    cdef size_t run
    cdef double began, breaks_s
    cdef long long edges

cdef class Span:
    cdef RunState _state
    cdef str _name
    cdef size_t _run
    cdef bint _is_pause, _is_data
    cdef OpenSpan _last
    cdef Prefix _train_prefix
    cdef Series _series
    cdef Series _series_in(self, Prefix prefix)
    @cython.final
    @cython.locals(entry=OpenSpan)
    cdef inline OpenSpan _open(self, Timeline timeline)
    @cython.final
    cdef inline OpenSpan _close(self)
    @cython.final
    @cython.locals(is_same_kind=bint)
    cdef inline OpenSpan _find(self, OpenSpan entry)

@cython.final
cdef class Pause(Span):
    cdef Loop _earlier_pass

cpdef OpenSpan still_open(OpenSpan span)
cpdef count_as_data(Scope scope, double seconds)
@cython.locals(entry=OpenSpan)
cpdef count_wait(Scope scope, double seconds)
@cython.locals(entry=OpenSpan)
cpdef OpenSpan open_pause(RunState state)
@cython.locals(pause=OpenSpan)
cpdef bint is_paused(Scope scope) except -1
cpdef SpanEnded span_event(Scope scope, name, double now, double seconds)
@cython.locals(event=SpanEnded)
cdef SpanEnded _event(Scope scope, name, Series series, double now, double seconds)
