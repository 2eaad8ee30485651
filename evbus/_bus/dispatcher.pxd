cimport cython
from evbus._bus.compact cimport Compact

cdef int _CALLS_TO_SKIP, _CALLS_TO_TIME

cdef class Pending:
    cpdef bint is_ready(self) except? -1
    cpdef resolve(self)

@cython.final
cdef class _Call:
    cdef readonly object function, future

cdef class Taker:
    cdef int take(self, event) except -1

cdef class _Handler(Taker):
    cdef object _function
    cdef int take(self, event) except -1

@cython.final
cdef class Receiver:
    cdef readonly object kind
    cdef Taker handler

@cython.final
cdef class Route:
    cdef list[Receiver] receivers
    cdef int is_counted

@cython.final
cdef class Dispatcher:
    # What `post` touches comes first, so that it shares a cache line.
    cdef list _queue
    cdef long long _load, _limit
    cdef readonly long long ticks
    cdef readonly bint is_stopped, waits_for_device
    cdef readonly long long lost, discarded
    cdef readonly double cpu_s
    cdef readonly list laggards, savers
    cdef object _clock, _report, _first, _give_up, _on_discard, _call_costs, _ring, _thread, _started
    cdef list _receivers, _awaited
    cdef dict[object, Route] _routes
    cdef set _faults
    cdef long long _dispatched
    cdef int _calls_seen
    cdef double _late_at
    cdef bint _is_behind, _is_draining
    cdef set _sleepers
    cpdef int post(self, event, Py_ssize_t load=*) except -1
    cpdef int emit(self, event) except -1
    cdef Route _route(self, kind)
    cdef _relieve(self, event)
    cdef _time_call(self, event)
    cdef bint _must_wait(self, Pending event) except? -1
    @cython.locals(done=Py_ssize_t, until=double)
    cdef Py_ssize_t _dispatch_slice(self, Py_ssize_t most) except? -1
