cimport cython
from evbus._values.points cimport Column, Series
from evbus._values.rows cimport StepRow

@cython.final
cdef class Phase:
    cdef readonly Py_ssize_t number
    cdef readonly bint on_device

cdef class Places

@cython.final
cdef class Phases:
    cdef readonly list names
    cdef list[Phase] _by_series
    cdef Places _places
    cpdef Places places(self, StepRow row)
    cpdef Phase of(self, Series series)

@cython.final
cdef class PhaseAt:
    cdef readonly Py_ssize_t index, number

@cython.final
cdef class Places:
    cdef list columns
    cdef list[PhaseAt] on_host, on_device
    @cython.locals(index=Py_ssize_t, phase=Phase, places=list[PhaseAt])
    cdef _find(self, Phases phases, list[Column] columns)

@cython.final
cdef class Tally:
    cdef readonly double total, longest
    cdef void add(self, double seconds) noexcept

@cython.final
cdef class RankTimes:
    cdef public long long steps, last_step
    cdef public double first_wait_s
    cdef public bint waits_each_epoch
    cdef list[Tally] tallies

@cython.final
cdef class Typical:
    cdef readonly bint has_device
    cdef readonly object first_steps
    cdef Phases _phases
    cdef dict _ranks
    @cython.locals(host=RankTimes, device=RankTimes)
    cpdef take(self, rank, list[StepRow] rows)
    cdef _add(self, RankTimes times, StepRow row, list[PhaseAt] places)
