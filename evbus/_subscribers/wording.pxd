cimport cython
from evbus._values.points cimport Point, StepRow, is_finite, reduced

@cython.locals(points=list, point=Point, logged=int)
cpdef tuple of_rows(list[StepRow] rows, tuple skip=*)
cdef bint _is_shown(Point point)
cdef list _one_per_step(list[Point] points)
