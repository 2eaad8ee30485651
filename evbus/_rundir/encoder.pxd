cimport cython
from libc.string cimport memchr, memcpy
from evbus._values.packed cimport doubles, room_for
from evbus._values.points cimport Column, is_finite
from evbus._values.rows cimport StepRow

cdef inline Py_ssize_t find(const char* text, int byte, Py_ssize_t start, Py_ssize_t end) noexcept:
    cdef const char* found = <char*>memchr(text + start, byte, end - start)
    return found - text if found else -1

cdef inline Py_ssize_t put(
    char* lines, Py_ssize_t at, const char* text, Py_ssize_t start, Py_ssize_t end
) noexcept:
    memcpy(lines + at, text + start, end - start)
    return at + end - start

cdef int _COMMA
cdef bytes _START, _TIME, _END

@cython.final
cdef class Blank:
    cdef list columns
    cdef int ranks
    cdef bytes after_time
    cdef list[bytes] keys
    cdef Py_ssize_t length

@cython.final
cdef class Numbers:
    cdef bytes _array
    cdef const char* text
    cdef Py_ssize_t length, start, end
    cdef inline void move_on(self) noexcept

@cython.final
cdef class Lines:
    cdef bytearray _buffer
    cdef char* _text
    cdef Py_ssize_t _size
    cdef inline int add(self, bytes text) except -1
    cdef inline int add_next(self, bytes key, Numbers numbers) except -1

@cython.final
cdef class LineEncoder:
    cdef object _attempt
    cdef dict[str, bytes] _keys
    cdef Blank _blank
    @cython.locals(room=Py_ssize_t, blanks=list[Blank])
    cpdef bytearray encode(self, list[StepRow] rows)
    cdef Blank _blank_for(self, StepRow row)
    cdef bytes _key(self, str name)

@cython.locals(count=Py_ssize_t, at=Py_ssize_t, are_finite=bint)
cdef bytes _times_and_values(list[StepRow] rows)
