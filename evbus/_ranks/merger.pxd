cimport cython
from evbus._ranks.across cimport combine_rows
from evbus._ranks.overlap cimport Overlap
from evbus._values.points cimport Column
from evbus._values.rows cimport ByRank, StepRow, row_of

@cython.final
cdef class Waiting:
    cdef readonly double since, time
    cdef public dict names
    cdef public list columns
    cdef int rank
    cdef bint is_partial
    @cython.locals(row=StepRow)
    cpdef StepRow row(self, step, kind, list points)

@cython.final
cdef class StepPoints:
    cdef readonly ByRank by_rank
    cdef readonly dict[object, Waiting] waiting
    cdef readonly Overlap overlap
    @cython.locals(earlier=StepRow, column=Column, waiting=Waiting)
    cpdef add(self, int rank, StepRow row, double now)
    @cython.locals(row=StepRow, column=Column)
    cpdef list logged_by_all(self, list names, list ranks)
    cpdef list merged(self, list names)

@cython.final
cdef class Merger:
    cdef dict[object, StepPoints] _waiting
    cdef object _kept
    cdef double _last_end
    cdef readonly object apart
    cdef long long _kept_points, _forgotten, _highest
    @cython.locals(moment=StepPoints)
    cpdef add(self, int rank, list[StepRow] rows, double now)
