cimport cython
from evbus._values.points cimport Point, is_finite
from evbus._values.rows cimport StepRow

@cython.final
cdef class Nonfinite:
    cdef object _alert, _origins
    cdef set _bad, _reported
    cdef dict _newly_bad(self, list[StepRow] rows)
    cdef bint _turns_bad(self, Point point) except? -1
