cimport cython
from evbus._values.rules cimport Rule

cdef Py_ssize_t _MAX_UNWEIGHED

@cython.final
cdef class Series:
    cdef readonly str name
    cdef readonly Py_ssize_t index
    cdef readonly bint is_evaluation

@cython.final
cdef class Point:
    cdef readonly Series series
    cdef readonly Rule rule
    cdef public double value, weight
    cdef public long long step
    cpdef bint is_evaluation(self)

@cython.final
cdef class StepRow:
    cdef public long long step
    cdef public double time
    cdef readonly list[Point] points
    cdef public str kind
    cdef public int ranks
    cdef public bint is_partial, is_provisional

@cython.final
cdef class Totals:
    cdef list[Point] _by_series, _unweighed
    cdef list[Series] _order
    cpdef add(self, Point point)
    cpdef add_unweighed(self, Point point)
    cpdef bint weigh(self, double weight)
    cpdef list[Point] points(self)
    cpdef clear(self)
    cdef list _with_unweighed(self)

@cython.locals(point=Point)
cpdef Point new_point(Series series, Rule rule, double value, double weight, long long step=*)
cpdef Py_ssize_t count_points(list[StepRow] rows)
cpdef bint is_finite(double value) noexcept
cpdef double combined(str how, double a, double a_weight, double b, double b_weight)
cpdef Point merged(Point earlier, Point later)
cpdef Point reduced(list[Point] points)
