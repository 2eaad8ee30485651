cdef dict _readers

cpdef dict flatten(values, reject, bint keeps_media, bint keeps_tensors, int depth=*)
cpdef number_or_none(value)
cdef _reader(kind)
