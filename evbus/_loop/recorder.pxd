cimport cython
from evbus._bus.compact cimport Logged, stamp
from evbus._loop.batches cimport end_by_hand, start_by_hand
from evbus._loop.loop cimport Scope, current
from evbus._loop.spans cimport Span, span_event
from evbus._loop.state cimport RunState
from evbus._values.names cimport Prefix
from evbus._values.points cimport Point, new_point
from evbus._values.rules cimport Rule, parse
from evbus._values.scalars cimport flatten

cdef object _MAX_STEP

@cython.final
cdef class Recorder:
    cdef readonly object media_gate
    cdef RunState _state
    cdef object _reject
    cdef dict[object, Span] _spans
    cdef dict[Rule, Rule] _rates
    @cython.locals(weight=object)
    cpdef log(self, values, step, n, reduce, across, split, original=*)
    cpdef Span span(self, name)
    @cython.locals(event=Logged)
    cdef Logged _new_event(self, Scope scope)
    @cython.locals(known_weight=double, number=double, points=list)
    cdef _publish(
        self, Scope scope, Logged event, dict flat, Prefix prefix, Rule rule, weight, bint gives_rates
    )
    cdef Rule _rate_rule(self, Rule counter)

cdef long long _whole(argument, value) except -1
cdef _split(split)
cdef _original(event, kind)
