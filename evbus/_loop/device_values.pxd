cimport cython
from evbus._bus.compact cimport Logged
from evbus._bus.dispatcher cimport Pending
from evbus._device.reading cimport Reading
from evbus._loop.state cimport RunState
from evbus._values.packed cimport pack, unpack
from evbus._values.scalars cimport Element, has_unread, is_dtensor

cdef class DeviceLog(Pending):
    cdef RunState _state
    cdef Logged _event
    cdef Reading _reading
    cdef dict _scales
    @cython.locals(place=Py_ssize_t, values=list, plain=object)
    cdef start(self, weight)
    cpdef bint is_ready(self) except? -1
    @cython.locals(values=list, event=Logged)
    cpdef resolve(self)
    @cython.locals(end=Py_ssize_t, values=list)
    cdef Py_ssize_t _add_vector(self, vector, Py_ssize_t first) except? -1

cpdef publish(RunState state, Logged event, weight)
