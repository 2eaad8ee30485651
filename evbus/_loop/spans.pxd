cimport cython
from cpython.contextvars cimport get_value
from evbus._bus.compact cimport SpanEnded, span_ended
from evbus._loop.loop cimport Loop, Scope, current, own_scope
from evbus._loop.state cimport RunState, Timeline
from evbus._values.names cimport Prefix
from evbus._values.points cimport Series

cdef extern from "Python.h":
    object set_value "PyContextVar_Set" (object variable, object value)
    ctypedef struct Thread "PyThreadState":
        void* context
    Thread* this_thread "PyThreadState_Get" ()

cdef inline size_t this_context() noexcept:
    return <size_t>this_thread().context

cdef object _newest

@cython.final
cdef class OpenSpan:
    cdef readonly str name
    cdef readonly OpenSpan outer
    cdef readonly bint is_open, is_pause, is_repeat
    cdef size_t run, context
    cdef double began, breaks_s
    cdef long long edges

@cython.final
cdef class _BoundOnce:
    cdef str _name
    cdef Py_ssize_t _place

cdef class Span:
    cdef tuple methods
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
    @cython.locals(is_free=bint)
    cdef inline bint _may_reuse(self, OpenSpan last) noexcept
    @cython.final
    cdef inline OpenSpan _close(self)
    @cython.final
    cdef inline OpenSpan _find(self, OpenSpan entry)
    @cython.final
    @cython.locals(is_same_kind=bint)
    cdef inline bint _is_own(self, OpenSpan entry) except -1

@cython.final
cdef class Pause(Span):
    cdef Loop _earlier_pass

cpdef OpenSpan still_open(OpenSpan span)
@cython.locals(last=OpenSpan)
cdef OpenSpan _last_entry(RunState state)
cdef tuple _methods(Span span)
@cython.locals(entry=OpenSpan)
cdef OpenSpan _new_entry(RunState state, OpenSpan last)
cpdef count_as_data(Scope scope, double seconds)
@cython.locals(entry=OpenSpan)
cpdef count_wait(Scope scope, double seconds)
@cython.locals(entry=OpenSpan)
cpdef OpenSpan open_pause(RunState state)
@cython.locals(pause=OpenSpan)
cpdef bint is_paused(Scope scope) except -1
cpdef SpanEnded span_event(Scope scope, name, double now, double seconds)
