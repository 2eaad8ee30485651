cimport cython
from evbus._values.points cimport Column, Point, Series, combined, new_point
from evbus._values.rows cimport Block, StepRow
from evbus._values.rules cimport Rule

@cython.final
cdef class Across:
    cdef Column _column
    cdef Rule _rule
    cdef bint _is_norm
    cdef Py_ssize_t _count
    cdef double _first, _total, _weights, _longest
    @cython.locals(share=double, amount=double)
    cdef add(self, double value, double weight)
    cpdef Point point(self)
    @cython.locals(amount=double)
    cdef double _amount(self, double value, double weight) noexcept

@cython.locals(found=dict, columns=list, placed=list[Across], place=Py_ssize_t, block=Block)
cpdef dict combine_rows(list[StepRow] rows)
@cython.locals(across=Across)
cdef Across _add(dict found, Column column, double value, double weight)
