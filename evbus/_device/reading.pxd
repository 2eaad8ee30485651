cimport cython
from evbus._device.snapshots cimport Snapshot, take
from evbus._values.scalars cimport is_behind, kind_of

@cython.final
cdef class Group:
    cdef object device, dtype
    cdef list tensors, places, indexes

@cython.final
cdef class Reading:
    cdef readonly list values
    cdef list[Group] _groups
    cdef list _copies
    @cython.locals(group=Group)
    cpdef add(self, tensor, Py_ssize_t place)
    cpdef add_vector(self, tensor, list places, list indexes)
    @cython.locals(left=list[Group], groups=list[Group])
    cpdef list start(self)
    @cython.locals(snapshot=Snapshot)
    cpdef bint has_arrived(self) except? -1
    @cython.locals(snapshot=Snapshot, group=Group, groups=list[Group])
    cpdef Py_ssize_t finish(self) except? -1
    cdef _start(self, device, list[Group] groups, list failures)
    cdef _fill(self, Group group, numbers)
