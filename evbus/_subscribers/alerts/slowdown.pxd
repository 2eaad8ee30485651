cimport cython
from evbus._values.points cimport Point
from evbus._values.rows cimport StepRow

cdef object _STEP_TIME
cdef int _BLOCK

@cython.final
cdef class Slowdown:
    cdef object _alert, _recent, _rows, _stretch
    cdef long long _steps, _first_slow, _until_review
    cdef double _seconds, _data_s, _baseline, _limit_s, _trained_s
    cdef bint _is_warm
    cdef _take_rows(self, list[StepRow] rows)
    cdef _end_block(self, double mean, StepRow row)
    cdef _remember(self, list means)
