cimport cython

@cython.final
cdef class Position:
    cdef public long long step, current
    cdef public bint in_step
    cdef public object training
    cdef readonly dict passes
