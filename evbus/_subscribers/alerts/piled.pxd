from evbus._bus.compact cimport Compact, Logged, StepBegan
from evbus._bus.dispatcher cimport Taker

cdef class Piled(Taker):
    cdef object _alert, _calls
    cdef long long _step
    cdef bint _is_settled
    cdef int take(self, event) except -1
    cdef _look(self, Compact event)
    cdef _count(self, Logged event)
