cimport cython
from evbus._bus.compact cimport BatchEnded, Compact, SpanEnded, StepBegan

@cython.locals(origin=double)
cpdef bytes encode(list[Compact] events, double now)
cdef tuple _of_span(SpanEnded event)
cdef tuple _of_batch(BatchEnded event)
cdef tuple _of_step(StepBegan event)
cdef double _to_nanoseconds(double seconds)
