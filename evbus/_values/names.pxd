cimport cython
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.string cimport memcmp
from evbus._values.packed cimport doubles, room_for
from evbus._values.points cimport Column, Series
from evbus._values.rules cimport Rule
from evbus._values.scalars cimport captured

@cython.final
cdef class KeySet:
    cdef readonly list keys, columns
    cdef readonly Rule rule
    cdef readonly bint has_rates
    cdef bint _had_only_numbers
    @cython.locals(index=Py_ssize_t, place=Py_ssize_t, deferred_type=object, unread=list, keys=list)
    cpdef read(self, dict values)

# Cython's own `==` finds which string comes first, which takes over twice as long.
cdef inline bint _is_same(key, known) noexcept:
    if type(key) is not str or type(known) is not str:
        return False
    cdef Py_ssize_t length = PyUnicode_GET_LENGTH(key), width = PyUnicode_KIND(key)
    if length != PyUnicode_GET_LENGTH(known) or width != PyUnicode_KIND(known):
        return False
    return memcmp(PyUnicode_DATA(key), PyUnicode_DATA(known), length * width) == 0

@cython.final
cdef class Prefix:
    cdef readonly object split
    cdef readonly bint is_evaluation
    cdef readonly list[KeySet] recent
    cdef readonly object names
    cdef dict[object, Series] _values, _rates, _spans
    cpdef Series value(self, key)
    cpdef Series rate(self, Series counter)
    cpdef Series span(self, name)
