cimport cython
from evbus._values.points cimport Column, Series
from evbus._values.rows cimport RowWriter, StepRow

cdef Py_ssize_t _ROW_WORDS, _CODE_BITS
cdef double _LATEST_TIME
cdef tuple _RULES

cpdef bytes pack_rows(list[StepRow] rows, long long era, dict numbers)
cpdef list unpack_rows(bytes body, list names, RowWriter writer)
@cython.locals(
    row=StepRow, columns=list, column=Column, at=Py_ssize_t, end=Py_ssize_t, start=Py_ssize_t,
    size=Py_ssize_t, labels=Py_ssize_t, place=Py_ssize_t, kind=Py_ssize_t, is_sound=bint,
    moment=cython.longlong, time=double, weight=double,
)
cdef list _rows_in(const long long[::1] whole, const double[::1] real, list names, RowWriter writer)
@cython.locals(series=Series, number=cython.longlong, code=Py_ssize_t)
cdef Column _column(long long label, list names)
@cython.locals(at=Py_ssize_t, rest_at=Py_ssize_t, body_at=Py_ssize_t, head=tuple, rest=list)
cpdef decode_mailbox(bytes data, ack=*)
