cimport cython

cdef dict _readers, _kinds
cdef object _plain_tensor

@cython.final
cdef class Element:
    cdef readonly object vector
    cdef readonly Py_ssize_t index

cpdef dict flatten(values, reject, bint keeps_media, bint keeps_tensors, int depth=*)
cpdef captured(value, bint is_likely_0d)
cpdef bint has_unread(list values) except? -1
cpdef bint is_dtensor(value) except? -1
cpdef bint is_behind(tensor) except? -1
cpdef bint is_behind_on(str kind, tensor) except? -1
cpdef str kind_of(device)
cdef _reader(kind)
cdef _as_python(tensor)
