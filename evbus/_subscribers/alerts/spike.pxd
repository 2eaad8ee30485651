cimport cython
from evbus._values.points cimport Column, Point, is_finite
from evbus._values.rows cimport StepRow

cdef long long _WARM_UP, _YOUNG
cdef double _SUSPECT, _DECAY, _FLOOR

@cython.final
cdef class Curve:
    cdef public bint is_training, is_watched, was_up, was_reported
    cdef public long long count, turns, climbed_at
    cdef public double last, before_last, last_weight, bar, floor, base, usual

@cython.final
cdef class Spike:
    cdef object _alert, _position
    cdef list[Curve] _curves
    cdef list _columns
    cdef list[Curve] _of_columns
    @cython.locals(curve=Curve, place=Py_ssize_t)
    cdef _take_rows(self, list[StepRow] rows)
    cdef Curve _watched(self, StepRow row, Py_ssize_t place)
    @cython.locals(value=double, is_far=bint, is_ordinary=bint)
    cdef int _follow(self, Curve curve, StepRow row, Py_ssize_t place) except -1
    cdef bint _climb(self, Curve curve, Point point, double time) except? -1
