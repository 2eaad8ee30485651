cimport cython
from evbus._values.points cimport Point, is_finite
from evbus._values.rows cimport StepRow
from evbus.sinks._throttle.curve cimport Curve, Held

@cython.final
cdef class Intervals:
    cdef public long long stride
    cdef long long _every_steps, _every_samples, _step
    cdef double _every_s, _start, _samples_before, _by_rate, _by_weight
    cpdef begin_row(self, StepRow row)
    @cython.locals(interval=double, is_alone=bint, only_steps=bint)
    cpdef place(self, Curve curve, Held held)
    cdef _count_samples(self, StepRow row)
