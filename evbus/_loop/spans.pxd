cimport cython
from cpython.contextvars cimport get_value
from evbus._bus.compact cimport SpanEnded, span_ended
from evbus._loop.loop cimport Loop, Scope, current, own_scope
from evbus._loop.state cimport RunState, Timeline
from evbus._values.names cimport Prefix
from evbus._values.points cimport Series

cdef extern from "Python.h":
    object set_value "PyContextVar_Set" (object variable, object value)

# A context holds a mapping, which holds a node, which holds the values. Copies share these, so a
# value is this context's alone if each link to it is the only one. In doubt, the answer is None.
cdef extern from *:
    """
    static int evbus_keep(PyObject *held, void *last) { *(PyObject **) last = held; return 0; }
    static int evbus_is(PyObject *held, void *wanted) { return held == wanted; }

    static PyObject *evbus_unshared(PyObject *variable) {
        PyObject *value, *holder = PyThreadState_Get()->context;
        if (PyContextVar_Get(variable, NULL, &value) < 0) return NULL;
        int is_alone = holder && Py_REFCNT(value) == 2;  /* the node's reference, and ours */
        for (int depth = 0; is_alone && depth < 2; depth++) {
            Py_TYPE(holder)->tp_traverse(holder, evbus_keep, &holder);
            is_alone = Py_REFCNT(holder) == 1 && PyType_IS_GC(Py_TYPE(holder));
        }
        if (is_alone && Py_TYPE(holder)->tp_traverse(holder, evbus_is, value)) return value;
        Py_DECREF(value);
        Py_RETURN_NONE;
    }
    """
    object unshared "evbus_unshared" (object variable)

cdef object _newest

@cython.final
cdef class OpenSpan:
    cdef readonly str name
    cdef readonly OpenSpan outer
    cdef readonly bint is_open, is_pause, is_repeat
    cdef size_t run
    cdef double began, breaks_s
    cdef long long edges

@cython.final
cdef class Newest:
    cdef OpenSpan entry

cdef class Span:
    cdef RunState _state
    cdef str _name
    cdef size_t _run
    cdef bint _is_pause, _is_data
    cdef OpenSpan _last
    cdef Prefix _train_prefix
    cdef Series _series
    cdef Series _series_in(self, Prefix prefix)
    @cython.final
    @cython.locals(entry=OpenSpan)
    cdef inline OpenSpan _open(self, Timeline timeline)
    @cython.final
    cdef inline OpenSpan _close(self)
    @cython.final
    @cython.locals(is_same_kind=bint)
    cdef inline OpenSpan _find(self, OpenSpan entry)

@cython.final
cdef class Pause(Span):
    cdef Loop _earlier_pass

@cython.locals(newest=Newest)
cdef OpenSpan _innermost()
@cython.locals(newest=Newest)
cdef int _make_newest(OpenSpan entry) except -1
cpdef OpenSpan still_open(OpenSpan span)
cpdef count_as_data(Scope scope, double seconds)
@cython.locals(entry=OpenSpan)
cpdef count_wait(Scope scope, double seconds)
@cython.locals(entry=OpenSpan)
cpdef OpenSpan open_pause(RunState state)
@cython.locals(pause=OpenSpan)
cpdef bint is_paused(Scope scope) except -1
cpdef SpanEnded span_event(Scope scope, name, double now, double seconds)
