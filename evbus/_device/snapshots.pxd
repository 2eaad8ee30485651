cimport cython

cdef class Pool

@cython.final
cdef class Slot:
    cdef Pool pool
    cdef tuple layout
    cdef object block, _memory
    cdef Py_ssize_t _last_at, _echo_at
    cdef bytes _blank, _no_echo
    cdef list _parts, views
    cdef clear(self)
    @cython.locals(raw=bytes)
    cdef bytes read(self)
    cdef bint may_await_echo(self, bytes raw) except? -1
    cdef tuple decode(self, bytes raw, Py_ssize_t part)

@cython.final
cdef class Pool:
    cdef readonly object arena
    cdef object stack, has_autocast, has_gradients, set_gradients
    cdef frozenset dtypes
    cdef dict[object, list] _spare
    cdef Slot take(self, tuple layout)
    cdef give_back(self, Slot slot)

@cython.final
cdef class Snapshot:
    cdef Slot _slot
    cdef bytes _raw
    cpdef bint has_arrived(self) except? -1
    cpdef tuple values(self, Py_ssize_t part)
    cdef _release(self)

@cython.locals(pool=Pool)
cpdef Snapshot take(kind, number, list groups)
@cython.locals(index=Py_ssize_t, group=list)
cdef Snapshot _launch(Pool pool, list groups)
@cython.locals(snapshot=Snapshot)
cdef _release_arrived()
