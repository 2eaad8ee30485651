cimport cython
from evbus._values.points cimport Point, StepRow, is_finite

@cython.final
cdef class Window:
    cdef readonly Point newest
    cdef readonly long long first_step, count
    cdef list _ring
    cdef Py_ssize_t _size, _at
    cdef double _weight, _total
    cdef add(self, Point point)

@cython.final
cdef class Meters:
    cdef readonly Py_ssize_t size
    cdef object _names
    cdef list[Window] _windows
    cdef _take_rows(self, list[StepRow] rows)

cpdef double weight_of(Point point) noexcept
