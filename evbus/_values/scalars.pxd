cdef dict _readers

cpdef dict flatten(values, reject, bint keeps_media, bint keeps_tensors, int depth=*)
cdef bint _are_floats(dict values)
cdef _reader(kind)
