cimport cython
from evbus._values.points cimport Column, is_finite
from evbus._values.rows cimport StepRow

@cython.final
cdef class Extremes:
    cdef double last, low, high
    cdef long long last_step, low_step, high_step
    cdef inline bint add(self, long long step, double value) noexcept
    cdef inline void consider(self, long long step, double value) noexcept
    @cython.locals(whole=Extremes)
    cdef summary(self)

@cython.final
cdef class Tally:
    cdef public bint is_exact
    cdef dict[str, Extremes] _names
    cdef list[Column] _columns
    cdef list[Extremes] _of_columns
    @cython.locals(row=StepRow, place=Py_ssize_t)
    cpdef add(self, list[StepRow] rows)
    cdef Extremes _extremes(self, str name)
