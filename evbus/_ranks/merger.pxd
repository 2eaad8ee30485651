cimport cython
from evbus._ranks.across cimport combine
from evbus._values.points cimport Point, Series
from evbus._values.rows cimport StepRow

@cython.final
cdef class Waiting:
    cdef readonly double since, time
    cdef public dict names
    cdef int rank

@cython.final
cdef class Moment:
    cdef readonly dict[object, dict] by_rank
    cdef readonly dict[object, Waiting] waiting
    @cython.locals(points=dict)
    cpdef add(self, int rank, StepRow row, double now)
    @cython.locals(ranks=list, points=dict)
    cpdef list merged(self, list names)

@cython.final
cdef class Merger:
    cdef dict[object, Moment] _waiting
    cdef object _kept
    cdef long long _kept_points, _forgotten, _highest
    @cython.locals(moment=Moment)
    cpdef add(self, int rank, list[StepRow] rows, double now)
