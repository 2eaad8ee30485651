cimport cython

cdef int _LENGTH, _NOTHING, _CHANGED
cdef tuple _PLAIN

@cython.final
cdef class Sizer:
    cdef readonly object doubt
    cdef long long _full, _left, _length, _count, _expected, _size
    cdef bint _is_exact, _is_numbered, _have_differed, _follows
    cdef object _confirmed, _possible, _counts, _reason, _first, _type
    cdef tuple _keys
    cdef int _what
    @cython.locals(expected=cython.longlong, count=cython.longlong)
    cpdef Py_ssize_t size_of(self, batch) except? -3
    cdef Py_ssize_t _read(self, item) except? -3

cdef bint _holds_nothing(item) except? -1
