cimport cython
from evbus._values.points cimport Column, Point, is_finite, new_point
from evbus._values.rows cimport StepRow

@cython.final
cdef class Window:
    cdef readonly Column column
    cdef readonly long long first_step, count
    cdef readonly double first_value, time
    cdef readonly bint was_late
    cdef long long _bad_since
    cdef double[::1] _ring
    cdef Py_ssize_t _size, _at
    cdef double _weight, _total, _newest_weight, _bad_value
    @cython.locals(at=Py_ssize_t, value=double)
    cdef int add(self, StepRow row, Py_ssize_t place) except -1

@cython.final
cdef class Meters:
    cdef readonly Py_ssize_t size
    cdef object _names
    cdef list[Window] _windows, _of_columns
    cdef list _columns
    @cython.locals(is_late=bint, place=Py_ssize_t)
    cdef _take_rows(self, list[StepRow] rows)
    cdef Window _window(self, StepRow row, Py_ssize_t place)
