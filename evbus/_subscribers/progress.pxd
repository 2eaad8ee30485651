cimport cython
from evbus._values.points cimport Point
from evbus._values.rows cimport StepRow, count_points

cdef long long _MAX_HELD

@cython.final
cdef class TrainingLines:
    cdef object _emit, _position, _eta, _pacer
    cdef list[StepRow] _unsaid
    cdef dict _rare
    cdef long long _steps, _window, _held, _step
    @cython.locals(may_speak=bint, ends_window=bint)
    cdef _take_rows(self, list[StepRow] rows)
    @cython.locals(count=Py_ssize_t, row=StepRow)
    cdef _forget(self)
    @cython.locals(row=StepRow, index=Py_ssize_t, place=Py_ssize_t)
    cdef _keep_rare(self, list[StepRow] rows, Py_ssize_t count)

@cython.locals(row=StepRow)
cdef _last_eta(list[StepRow] rows)
cdef list _of_passes(list[StepRow] rows)
