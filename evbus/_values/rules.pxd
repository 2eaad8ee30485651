cimport cython

@cython.final
cdef class Rule:
    cdef readonly str reduce, across, role
    cdef readonly bint is_evaluation, is_logged, is_rate, is_mean
    cdef readonly int code, reducer, across_reducer
    cdef public Rule as_evaluation

cdef dict[object, dict] _PARSED

cpdef Rule parse(reduce, across)
