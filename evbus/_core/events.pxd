cdef extern from "Python.h":
    int set_field "PyObject_GenericSetAttr" (object event, object name, object value) except -1

cdef object _NOW, _unix_time
