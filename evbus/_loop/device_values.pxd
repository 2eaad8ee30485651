cimport cython
from evbus._bus.compact cimport Logged
from evbus._device.reading cimport Reading
from evbus._loop.state cimport RunState
from evbus._values.scalars cimport Element, is_dtensor

@cython.final
cdef class DeviceLog:
    cdef RunState _state
    cdef Logged _event
    cdef readonly Reading reading
    cdef dict _scales
    @cython.locals(place=Py_ssize_t, values=list, plain=object)
    cdef start(self, weight)
    @cython.locals(values=list)
    cpdef Logged resolve(self)
    @cython.locals(end=Py_ssize_t, values=list)
    cdef Py_ssize_t _add_vector(self, vector, Py_ssize_t first) except? -1

cpdef publish(RunState state, Logged event, weight)
cpdef finish(RunState state, Reading reading)
