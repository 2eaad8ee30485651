cimport cython
from evbus._values.points cimport Column, Point, is_finite, reduced
from evbus._values.rows cimport StepRow

@cython.locals(points=list, column=Column, columns=dict, by_series=dict, logged=int)
cpdef tuple of_rows(list[StepRow] rows, tuple skip=*)
cdef list _finite(list[Point] points)
cdef bint _is_shown(Column column) except? -1
cdef list _one_per_step(list[Point] points)
