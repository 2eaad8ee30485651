cimport cython
from evbus._values.rows cimport StepRow
from evbus.sinks._throttle.budget cimport Queue
from evbus.sinks._throttle.curve cimport Curve, Held, hold
from evbus.sinks._throttle.intervals cimport Intervals

@cython.final
cdef class Throttle:
    cdef public object total_steps
    cdef Intervals _intervals
    cdef object _per_name, _budget, _clock
    cdef dict[str, Curve] _curves
    cdef Py_ssize_t _layers
    cdef double _most_out_of_turn
    @cython.locals(row=StepRow, curve=Curve, held=Held)
    cdef _hold(self, list[StepRow] rows, double now)

@cython.locals(held=Held, lap=Py_ssize_t, last=cython.longlong)
cdef list _rows(list[Queue] queues)
