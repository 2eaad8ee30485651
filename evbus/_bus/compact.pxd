cimport cython
from evbus._values.points cimport Column, Series
from evbus._values.totals cimport Totals

@cython.final
cdef class LoopInfo:
    cdef readonly long long number, step
    cdef public long long stride
    cdef readonly object split
    cdef public object total
    cdef readonly double began
    cdef public bint is_pass, drives, has_ended, sees_loader
    cdef public Column data_time, model_time, step_time, samples
    cdef readonly Totals totals
    cdef public object agreed

cdef class Compact:
    cdef public double time, unix_time
    cdef public long long step, named_by
    cdef public bint moves_step, is_bare
    cdef public LoopInfo in_pass
    cdef public object original

@cython.final
cdef class Logged(Compact):
    cdef public list[Column] columns
    cdef public object values
    cdef public double weight
    cdef public LoopInfo result_of
    cdef public bint awaits_weight, in_loop

@cython.final
cdef class StepBegan(Compact):
    cdef public LoopInfo loop

@cython.final
cdef class BatchEnded(Compact):
    cdef public LoopInfo loop
    cdef public double data_s, model_s, size
    cdef public bint ends_step

@cython.final
cdef class SpanEnded(Compact):
    cdef public object name
    cdef public Series series
    cdef public double seconds

@cython.final
cdef class Measured(Compact):
    cdef readonly dict values

@cython.final
cdef class MediaLogged(Compact):
    cdef readonly dict media
    cdef readonly long refused

cpdef void stamp(Compact event, double time, LoopInfo in_pass) noexcept
@cython.locals(event=SpanEnded)
cpdef SpanEnded span_ended(double time, LoopInfo in_pass, name, Series series, double seconds)
