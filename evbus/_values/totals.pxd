cimport cython
from evbus._values.packed cimport doubles
from evbus._values.points cimport Column, Point, combined, new_point

cdef Py_ssize_t _MAX_UNWEIGHED

@cython.final
cdef class Total:
    cdef readonly Column column
    cdef readonly double value, weight
    cdef bint is_used, is_sent

@cython.final
cdef class Totals:
    cdef list[Total] order, rates, _by_series
    cdef Py_ssize_t size
    cdef list _unweighed
    @cython.locals(total=Total)
    cpdef int add(self, Column column, double value, double weight) except -1
    cpdef int add_all(self, list[Column] columns, bytes packed, double weight) except -1
    cpdef add_unweighed(self, list columns, bytes packed)
    cpdef bint weigh(self, double weight) except? -1
    @cython.locals(copy=Totals)
    cpdef Totals weighed(self)
    @cython.locals(total=Total)
    cpdef bint has_any(self, list[Column] columns) except? -1
    cpdef mark_sent(self)
    cpdef int clear(self) except -1
    cdef inline Total _known(self, Column column)
    cdef Total _new_total(self, Column column)
