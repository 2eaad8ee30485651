cimport cython
from evbus._values.rules cimport Rule

cdef int _MEAN, _SUM, _MIN, _MAX, _FIRST

cdef class Column

@cython.final
cdef class Series:
    cdef readonly str name
    cdef readonly Py_ssize_t index
    cdef readonly bint is_evaluation
    cdef list[Column] _columns
    cpdef Column column(self, Rule rule)

@cython.final
cdef class Column:
    cdef readonly Series series
    cdef readonly Rule rule
    cdef readonly Py_ssize_t index
    cdef readonly bint is_evaluation

@cython.no_gc  # here too, or the collector would track a subclass in another module
cdef class Point:
    cdef readonly Series series
    cdef readonly Rule rule
    cdef public double value, weight
    cdef public long long step
    cpdef bint is_evaluation(self) except? -1

@cython.locals(point=Point)
cpdef Point new_point(Series series, Rule rule, double value, double weight, long long step=*)
cpdef bint is_finite(double value) noexcept
cpdef double combined(int how, double a, double a_weight, double b, double b_weight) except? -1
cpdef merge_into(Point point, Point later)
cpdef Point merged(Point earlier, Point later)
@cython.locals(point=Point, base=double, excess=double)
cpdef Point reduced(list[Point] points)
