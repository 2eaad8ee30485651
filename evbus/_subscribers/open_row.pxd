cimport cython
from evbus._bus.compact cimport BatchEnded, LoopInfo
from evbus._values.points cimport Column, is_finite
from evbus._values.rows cimport RowWriter, StepRow
from evbus._values.totals cimport Total, Totals

@cython.final
cdef class OpenRow:
    cdef readonly str kind
    cdef readonly Totals totals
    cdef readonly long long step
    cdef readonly double time
    cdef public bint has_news, has_waited
    cdef readonly bint is_late
    cdef bint _is_pass, _has_ended
    cdef LoopInfo _loop
    cdef long long _batches, _batches_sent
    cdef double _data_s, _model_s, _samples
    cpdef int restart(self, long long step) except -1
    cpdef void touch(self, double time) noexcept
    cpdef int add_batch(self, BatchEnded event) except -1
    @cython.locals(batches=double, divisor=double, is_retimed=bint)
    cpdef StepRow news(self, RowWriter writer)

cdef int _divide(RowWriter writer, Column column, double total, double divisor) except -1
