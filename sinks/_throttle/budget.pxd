cimport cython
from evbus.sinks._throttle.curve cimport Curve, Held

@cython.final
cdef class Queue:
    cdef readonly Curve curve
    cdef readonly list[Held] points
    cdef public Py_ssize_t going
    cdef public bint is_crowded, is_stuck
    @cython.locals(count=Py_ssize_t)
    cpdef Py_ssize_t count(self, str kind) except? -1
    @cython.locals(index=Py_ssize_t, open_part=Py_ssize_t, parts=Py_ssize_t)
    cpdef squeeze(self, Py_ssize_t share)
