cimport cython
from evbus._device.snapshots cimport Snapshot, take
from evbus._values.scalars cimport kind_of, is_behind_on

@cython.final
cdef class Group:
    cdef object device, dtype
    cdef list tensors, places, indexes
    cdef Snapshot snapshot
    cdef Py_ssize_t part

@cython.final
cdef class Reading:
    cdef readonly list values
    cdef list[Group] _groups
    cdef Group _last_group
    @cython.locals(group=Group)
    cpdef add(self, tensor, Py_ssize_t place)
    cpdef add_vector(self, tensor, list places, list indexes)
    @cython.locals(first=Group, groups=list[Group])
    cpdef list start(self)
    cpdef bint has_arrived(self) except? -1
    cpdef list finish(self)
    cdef Group _group(self, device, dtype)
    @cython.locals(part=Py_ssize_t, group=Group)
    cdef _start(self, device, list[Group] groups, list failures)
    cdef _read_now(self, Group group, list failures)
    @cython.locals(position=Py_ssize_t)
    cdef _fill(self, Group group, numbers)
