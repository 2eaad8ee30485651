cimport cython
from evbus._loop.loop cimport Loop, Scope, current, scope_for_loop
from evbus._loop.spans cimport count_wait
from evbus._loop.state cimport RunState
from evbus._values.sizes cimport Sizer

cdef double _UNKNOWN
cdef object _END

@cython.final
cdef class Iteration:
    cdef readonly Loop loop
    cdef RunState _state
    cdef Sizer _sizer
    cdef object _split, _stride, _size, _total, _items, _ahead
    cdef double _fixed_size, _asked_at
    cdef bint _is_inner
    cdef long long _accumulate, _length, _position, _left_in_step
    cdef int _ask(self, Loop loop) except -1
    cdef int _end_wait(self, Loop loop) except -1
    cdef _begin(self, Loop loop, item)
    @cython.locals(loop=Loop)
    cdef Loop _open(self)
    cdef list _fetch(self)

@cython.locals(is_same=bint)
cpdef Loop loop_for_batch(RunState state, split, long long stride)
cpdef end_batch(Loop loop, original=*)
cpdef start_by_hand(RunState state, long long step, split, original)
cpdef end_by_hand(RunState state, long long step, split, double size, original)
@cython.locals(is_open=bint)
cdef Loop _open_batch(Scope scope, split)
cdef Loop _begin_at(RunState state, long long step, split, original)
