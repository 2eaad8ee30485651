cimport cython
from evbus._values.points cimport Series

@cython.final
cdef class Prefix:
    cdef readonly object split
    cdef readonly bint is_evaluation
    cdef object _names
    cdef dict[object, Series] _values, _rates, _spans
    cpdef Series value(self, key)
    cpdef Series rate(self, Series counter)
    cpdef Series span(self, name)
