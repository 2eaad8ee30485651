cimport cython
from evbus._values.points cimport Column, is_finite
from evbus._values.rows cimport StepRow

cdef object _OPTION

@cython.final
cdef class LineEncoder:
    cdef object _attempt
    cdef dict _line
    cdef list _columns, _names
    cdef int _ranks
    @cython.locals(lines=bytearray, is_number=bint)
    cpdef bytearray encode(self, list[StepRow] rows)
