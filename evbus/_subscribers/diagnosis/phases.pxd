cimport cython
from evbus._values.points cimport Point, Series, StepRow

@cython.final
cdef class Phase:
    cdef readonly str name
    cdef readonly Py_ssize_t number
    cdef readonly bint on_device

@cython.final
cdef class Phases:
    cdef readonly list names
    cdef list[Phase] _by_series
    cpdef Phase of(self, Series series)

@cython.final
cdef class Tally:
    cdef readonly double total, longest
    cdef void add(self, double seconds)

@cython.final
cdef class RankTimes:
    cdef public long long steps, last_step
    cdef list[Tally] tallies

@cython.final
cdef class Typical:
    cdef readonly bint has_device
    cdef Phases _phases
    cdef dict _ranks
    @cython.locals(host=RankTimes, device=RankTimes)
    cpdef take(self, rank, list[StepRow] rows)
    @cython.locals(step_s=double, data_s=double, has_other=bint)
    cdef bint _add(self, RankTimes times, StepRow row, bint on_device)
    cdef _add_phase(self, RankTimes times, Point point, bint on_device)
