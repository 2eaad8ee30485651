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
    cdef double _weight, _total, _bad_value
    @cython.locals(counted=double, at=Py_ssize_t)
    cdef int add(self, Column column, long long step, double value, double weight) except -1

@cython.final
cdef class Meters:
    cdef readonly Py_ssize_t size
    cdef object _names
    cdef list[Window] _windows
    @cython.locals(windows=list[Window], is_late=bint)
    cdef _take_rows(self, list[StepRow] rows)
