cimport cython
from evbus._values.points cimport Point
from evbus._values.rows cimport StepRow

cdef object _STEP_TIME

@cython.final
cdef class Overlap:
    cdef double _first_end, _last_end, _shortest_s, _end_before
    @cython.locals(place=Py_ssize_t)
    cpdef add(self, StepRow row)
    cpdef double follow(self, double end_before) except? -1
    @cython.locals(step_s=double, passed_s=double)
    cpdef retime(self, list[Point] points)
