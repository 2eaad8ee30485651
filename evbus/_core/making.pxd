cimport cython
from cpython.object cimport PyObject, PyObject_GenericSetAttr as set_field

cdef extern from "Python.h":
    Py_ssize_t PyVectorcall_NARGS(size_t count_and_flag)
    ctypedef struct Class "PyTypeObject":
        object (*tp_new)(Class* kind, tuple arguments, PyObject* keywords)
        object (*tp_vectorcall)(kind, PyObject* const* arguments, size_t count, PyObject* names)

cdef object _MISSING
cdef dict[object, tuple] _classes

@cython.locals(used=Py_ssize_t, defaults=list[tuple])
cdef make(kind, tuple keywords, list arguments)

cdef inline new(kind):
    return (<Class*>kind).tp_new(<Class*>kind, (), NULL)

cdef inline _call(kind, PyObject* const* arguments, size_t count_and_flag, PyObject* names):
    cdef tuple keywords = <tuple>names if names else ()
    cdef Py_ssize_t count = PyVectorcall_NARGS(count_and_flag) + len(keywords)
    return make(kind, keywords, [<object>arguments[place] for place in range(count)])

cdef inline send_calls_to_make(kind):
    (<Class*>kind).tp_vectorcall = _call
