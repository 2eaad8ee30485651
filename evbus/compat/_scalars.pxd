cimport cython
from evbus._values.points cimport Series
from evbus._values.rows cimport RowWriter
from evbus._values.rules cimport Rule

cdef Rule _RULE

@cython.final
cdef class Scalar:
    cdef object file
    cdef Series series
    cdef double value, time
    cdef long long step

@cython.final
cdef class Scalars:
    cdef RowWriter _writer
    cdef object _write, _encoder
    cdef dict[object, list] _rows
    cpdef add(self, Scalar scalar)
