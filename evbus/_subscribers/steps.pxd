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
    cdef public long long step
    cdef public double time

cdef class Steps(Taker):
    cdef readonly long long lost
    cdef Dispatcher _dispatcher
    cdef Position _position
    cdef object _clock
    cdef double _to_unix
    cdef OpenRow _current, _late
    cdef dict[LoopInfo, OpenRow] _passes
    cdef RowWriter _writer
    cdef list _finished
    cdef Py_ssize_t _finished_points
    cdef StepReached _reached
    cdef bint _is_driven, _has_ended
    cdef take(self, event)
    @cython.locals(row=OpenRow)
    cdef OpenRow _place(self, Compact event)
    cdef _advance(self, Compact event)
    cdef OpenRow _late_row(self, long long step)
    cdef _begin_step(self, StepBegan event)
    cdef _add_values(self, OpenRow row, Logged event)
    cdef _add_measured(self, OpenRow row, Measured event)
    cdef _add_span(self, OpenRow row, SpanEnded event)
    cdef _add_batch(self, OpenRow row, BatchEnded event)
    @cython.locals(news=StepRow)
    cdef _finish(self, OpenRow row, long long next_step)
