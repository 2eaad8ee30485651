cimport cython
from evbus._subscribers.diagnosis.phases cimport Phases, PhaseAt, Places
from evbus._values.rows cimport ByRank, StepRow

cdef Py_ssize_t _GAPS_PER_ROW

@cython.final
cdef class LineUp:
    cdef readonly bint has_news, has_device
    cdef Phases _phases
    cdef list _waiting, _warm_up
    cdef dict _heard
    cdef object _rounds
    cdef Py_ssize_t _world, _size
    cpdef take(self, Py_ssize_t rank, list[StepRow] rows, Py_ssize_t world)
    @cython.locals(by_rank=ByRank, gaps=Py_ssize_t)
    cdef _add(self, dict waiting, Py_ssize_t rank, StepRow row)
    @cython.locals(column=Py_ssize_t, line=Py_ssize_t, row=StepRow, place=PhaseAt)
    cdef _fill(self, double[:, :, ::1] table, double[:, ::1] ends, list[ByRank] steps, list ranks, bint on_device)
