cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memchr, memcpy
from evbus._values.packed cimport doubles, room_for
from evbus._values.points cimport Column, is_finite
from evbus._values.rows cimport StepRow

cdef Py_ssize_t _POINTS_AT_ONCE

cdef inline Py_ssize_t add_pair(bytearray lines, bytes key, bytes array, Py_ssize_t start) except -1:
    cdef char* number = PyBytes_AS_STRING(array) + start
    cdef Py_ssize_t left = PyBytes_GET_SIZE(array) - 1 - start
    cdef char* comma = <char*>memchr(number, b",", left)
    cdef Py_ssize_t length = comma - number if comma else left
    cdef Py_ssize_t key_at = PyByteArray_GET_SIZE(lines), number_at = key_at + PyBytes_GET_SIZE(key)
    PyByteArray_Resize(lines, number_at + length)
    memcpy(PyByteArray_AS_STRING(lines) + key_at, PyBytes_AS_STRING(key), number_at - key_at)
    memcpy(PyByteArray_AS_STRING(lines) + number_at, number, length)
    return start + length + 1 if comma else 0

@cython.final
cdef class LineEncoder:
    cdef bytes _attempt, _after_time
    cdef dict[str, bytes] _key_of
    cdef list _columns
    cdef int _ranks
    cdef list[bytes] _keys
    @cython.locals(steps=bytes, next_step=Py_ssize_t, next_number=Py_ssize_t)
    cdef _add(self, bytearray lines, list[StepRow] rows)
    @cython.locals(first=Py_ssize_t, last=Py_ssize_t, points=Py_ssize_t)
    cpdef bytearray encode(self, list[StepRow] rows)
    cdef _change_to(self, StepRow row)
    cdef bytes _key(self, str name)

@cython.locals(count=Py_ssize_t, at=Py_ssize_t, are_finite=bint)
cdef bytes _times_and_values(list[StepRow] rows)
