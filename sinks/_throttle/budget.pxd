cimport cython
from evbus.sinks._throttle.curve cimport Curve, Held

@cython.final
cdef class Queue:
    cdef readonly Curve curve
    cdef readonly list[Held] points
    cdef public Py_ssize_t going
    cdef public bint is_crowded, is_stuck
    cdef list[Held] _special
    cpdef Py_ssize_t count(self, str kind) except? -1
    @cython.locals(index=Py_ssize_t, open_part=Py_ssize_t, start=Py_ssize_t, size=Py_ssize_t, last=Held)
    cpdef squeeze(self, Py_ssize_t share)
