cimport cython
from evbus._values.points cimport Series
from evbus._values.rows cimport RowWriter
from evbus._values.rules cimport Rule

cdef Rule _RULE
cdef object _LOWEST_STEP, _HIGHEST_STEP

@cython.final
cdef class Scalar:
    cdef object file
    cdef list columns
    cdef double value, time
    cdef long long step

@cython.locals(scalar=Scalar)
cpdef Scalar new_scalar(file, list columns, double value, step, walltime)
cpdef checked_step(step)
cpdef checked_time(walltime)

@cython.final
cdef class Scalars:
    cdef RowWriter _writer
    cdef object _write, _encoder
    cdef dict[object, list] _rows
    cpdef add(self, Scalar scalar)
