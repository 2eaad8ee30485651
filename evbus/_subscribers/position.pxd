cimport cython

@cython.final
cdef class Position:
    cdef public long long step, current
    cdef public bint in_step, is_counted
    cdef public object training
    cdef readonly dict passes
