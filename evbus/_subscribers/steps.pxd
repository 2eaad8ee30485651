cimport cython
from evbus._bus.compact cimport (
    BatchEnded, Compact, Logged, LoopInfo, Measured, MediaLogged, SpanEnded, StepBegan
)
from evbus._bus.dispatcher cimport Dispatcher, Taker
from evbus._subscribers.open_row cimport OpenRow
from evbus._subscribers.position cimport Position
from evbus._values.rows cimport RowWriter, StepRow
from evbus._values.rules cimport Rule

cdef Rule _SPAN
cdef Py_ssize_t _BATCH_POINTS

@cython.final
cdef class StepReached:
    cdef bint is_named
    cdef public long long step
    cdef public double time

cdef class Steps(Taker):
    cdef readonly long long lost, too_late
    cdef Dispatcher _dispatcher
    cdef Position _position
    cdef object _clock
    cdef double _to_unix, _latest, _earliest
    cdef OpenRow _current
    cdef dict[object, OpenRow] _late
    cdef dict[LoopInfo, OpenRow] _passes
    cdef RowWriter _writer
    cdef list _finished
    cdef Py_ssize_t _finished_points
    cdef StepReached _reached
    cdef bint _is_driven
    cdef long long _first_step, _begun_step
    cdef int take(self, event) except -1
    @cython.locals(row=OpenRow)
    cdef OpenRow _place(self, Compact event)
    @cython.locals(row=OpenRow)
    cdef int _advance(self, Compact event) except -1
    @cython.locals(row=OpenRow)
    cdef OpenRow _late_row(self, Compact event)
    cdef int _begin_step(self, StepBegan event) except -1
    cdef int _add_values(self, OpenRow row, Logged event) except -1
    cdef _add_measured(self, OpenRow row, Measured event)
    cdef int _add_span(self, OpenRow row, SpanEnded event) except -1
    cdef int _add_batch(self, OpenRow row, BatchEnded event) except -1
    @cython.locals(news=StepRow)
    cdef int _finish(self, OpenRow row, long long next_step) except -1
