cimport cython
from evbus._values.points cimport Point, is_finite, merge_into
from evbus._values.rows cimport StepRow

cdef Py_ssize_t _BLOCK

@cython.final
cdef class Held(Point):
    cdef public double time
    cdef public double interval
    cdef public bint is_alone, is_partial, is_setting
    cdef public str kind
    cpdef bint is_apart(self) except? -1
    cdef bint is_empty(self) except? -1
    cpdef absorb(self, Held later)

@cython.locals(held=Held)
cpdef Held hold(StepRow row, Py_ssize_t place)

@cython.final
cdef class Spikes:
    cdef list _block
    cdef double _median, _reach, _previous
    cdef bint _has_noise
    cpdef bint is_spike(self, double value, double following) except? -1
    cpdef remember(self, double value)
    @cython.locals(ups=int, downs=int, index=Py_ssize_t, before=double, after=double, value=double)
    cdef _take_baseline(self, list block)

@cython.final
cdef class Curve:
    cdef readonly bint is_measured, is_layer, is_newest_sent
    cdef readonly list ready
    cdef readonly Held newest
    cdef public double step, samples, seconds, interval, heard_at, gap_s, served_at
    cdef public long long sent
    cdef Held _open
    cdef Spikes _spikes
    cdef double _step_before
    cdef bint _was_finite, _is_setting
    cdef long long _out_of_turn
    cpdef add(self, Held held, double most_out_of_turn)
    cpdef list due(self, bint is_last, double most_out_of_turn)
    cdef _judge(self, Held held, Held following, double most_out_of_turn)
    cdef _settle(self, Held held, Held following, double most_out_of_turn)
    cdef _end_interval(self)
