cdef extern from *:
    """
    #define evbus_room_for(count) PyBytes_FromStringAndSize(NULL, 8 * (count))
    #define evbus_doubles(packed) ((double *) PyBytes_AS_STRING(packed))
    """
    bytes room_for "evbus_room_for" (Py_ssize_t count)
    double* doubles "evbus_doubles" (bytes packed)

cpdef bytes pack(list values)
cpdef list unpack(bytes packed)
