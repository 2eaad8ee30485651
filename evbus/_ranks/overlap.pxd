cimport cython
from evbus._values.points cimport Point
from evbus._values.rows cimport ByRank, StepRow

cdef object _STEP_TIME

@cython.final
cdef class Overlaps:
    cdef dict _lead_s
    @cython.locals(timed=dict, seconds=double, least=double, step_s=double)
    cpdef double take(self, ByRank by_rank) except? -1

@cython.locals(place=Py_ssize_t)
cdef double _step_s(StepRow row) except? -2
@cython.locals(longest=double, step_s=double)
cpdef retime(list[Point] points, double overlap_s)
