cimport cython
from evbus._bus.compact cimport BatchEnded, LoopInfo
from evbus._values.points cimport Point, Series, StepRow, Totals, is_finite, new_point
from evbus._values.rules cimport Rule

cdef Rule _DURATION, _STEP_TIME, _RATE

@cython.final
cdef class OpenRow:
    cdef readonly str kind
    cdef readonly Totals totals
    cdef readonly long long step
    cdef readonly double time
    cdef public bint has_news, has_waited
    cdef dict _sent
    cdef LoopInfo _loop
    cdef long long _batches, _batches_sent
    cdef double _data_s, _model_s, _samples
    cpdef restart(self, long long step)
    cpdef void touch(self, double time)
    cpdef add_batch(self, BatchEnded event)
    @cython.locals(point=Point, batches=double, divisor=double)
    cpdef StepRow news(self)
    cdef _divide(self, list points, Series series, Rule rule, double total, double divisor)
