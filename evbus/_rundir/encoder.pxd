cimport cython
from evbus._values.points cimport Column, is_finite
from evbus._values.rows cimport StepRow

@cython.final
cdef class LineEncoder:
    cdef object _attempt
    cdef dict _by_name
    cdef list _keys, _columns
    cdef int _ranks
    cpdef bytes encode(self, list[StepRow] rows)
    cdef _find_keys(self, StepRow row)
