cimport cython
from evbus._values.points cimport Column, Point, combined, new_point

cdef Py_ssize_t _MAX_UNWEIGHED

@cython.final
cdef class Total:
    cdef readonly Column column
    cdef readonly double value, weight
    cdef bint is_used, is_sent

@cython.final
cdef class Totals:
    cdef list[Total] order, _by_series
    cdef Py_ssize_t size
    cdef list _unweighed
    @cython.locals(total=Total)
    cpdef add(self, Column column, double value, double weight)
    cpdef add_all(self, list[Column] columns, list values, double weight)
    cpdef add_unweighed(self, list columns, list values)
    cpdef bint weigh(self, double weight) except? -1
    @cython.locals(copy=Totals)
    cpdef Totals weighed(self)
    cpdef mark_sent(self)
    cpdef clear(self)
    cdef Total _new_total(self, Column column)
