cimport cython
from evbus._bus.compact cimport Logged, stamp
from evbus._loop.batches cimport end_by_hand, start_by_hand
from evbus._loop.loop cimport Scope, current
from evbus._loop.spans cimport is_paused, span_event
from evbus._loop.state cimport RunState
from evbus._values.names cimport KeySet, Prefix
from evbus._values.packed cimport pack
from evbus._values.rules cimport Rule, parse
from evbus._values.scalars cimport flatten, has_unread

cdef object BatchEnd, Metric, StepStart, _MAX_STEP
cdef Rule _MEAN
cdef Py_ssize_t _EVENT_LOAD, _CALLS_TO_KEEP, _SUMS_TO_CHECK

@cython.final
cdef class Recorder:
    cdef readonly object media_gate
    cdef RunState _state
    cdef object _reject
    cdef Prefix _last_prefix
    cdef long long _looked_at, _sums_to_check
    @cython.locals(weight=object, prefix=Prefix)
    cpdef log(self, values, step, n, reduce, across, split, original=*)
    @cython.locals(event=Logged)
    cdef Logged _new_event(self, Scope scope)
    @cython.locals(prefix=Prefix)
    cdef Prefix _prefix(self, split)
    cdef _capture(self, Logged event, values, Prefix prefix, Rule rule, bint is_count, bint has_rates)
    cdef _check_sums(self, Logged event, Rule rule)
    cdef _publish(self, Scope scope, Logged event, media, late_weight)

cdef long long _whole(argument, value) except -1
cdef double _size(size) except? -1
cdef _split(split)
cdef _kind_of(event)
cdef _original(event, kind)
