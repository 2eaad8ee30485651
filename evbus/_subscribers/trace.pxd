cimport cython
from evbus._bus.compact cimport BatchEnded, Compact, SpanEnded, StepBegan
from evbus._bus.dispatcher cimport Taker

cdef Py_ssize_t _WIDTH

cdef class Trace(Taker):
    cdef object _emit, _clock, _next_save
    cdef double[::1] _cells
    cdef list _names
    cdef Py_ssize_t _next
    cdef long long _count, _saved
    cdef double _to_unix
    @cython.locals(span=SpanEnded, batch=BatchEnded, step=StepBegan)
    cdef int take(self, event) except -1
    cdef int _keep(self, Compact event, int kind, name, double seconds) except -1

@cython.locals(numbers=cython.double[::1], origin=double, index=Py_ssize_t, at=Py_ssize_t)
cpdef bytes _encode(cells, list names, Py_ssize_t first, double to_unix, double now)
cdef double _to_nanoseconds(double seconds) except? -1
