cimport cython
from evbus._values.points cimport Column, Point, is_finite, reduced
from evbus._values.rows cimport StepRow

@cython.final
cdef class Values:
    cdef readonly dict numbers, worded, paces
    cdef readonly list usual
    cdef readonly bint has_logged
    cdef add_last(self, Column column, double value)

@cython.locals(column=Column, row=StepRow, place=Py_ssize_t, by_series=dict)
cpdef Values of_rows(list[StepRow] rows, tuple skip=*, object earlier=*)
@cython.locals(column=Column, c=Column)
cdef tuple _in_order(list columns)
cdef list _finite(list[Point] points)
cdef bint _is_pace(Column column) except? -1
cdef bint _is_amount(Column column) except? -1
cdef bint _goes_one_way(list[Point] points) except? -1
@cython.locals(place=Py_ssize_t, places=list, columns=list)
cdef _collect(list[StepRow] rows, dict[object, list] by_series)
cdef list _one_per_step(list[Point] points)
