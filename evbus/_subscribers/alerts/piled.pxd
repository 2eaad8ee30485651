from evbus._bus.compact cimport Logged
from evbus._bus.dispatcher cimport Taker

cdef class Piled(Taker):
    cdef object _alert, _calls
    cdef long long _step
    cdef bint _is_settled
    cdef int take(self, event) except -1
    cdef _count(self, Logged event)
