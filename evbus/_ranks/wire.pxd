cimport cython
from evbus._values.points cimport Column, Series
from evbus._values.rows cimport RowWriter, StepRow

cdef Py_ssize_t _ROW_WORDS, _CODE_BITS, _LETTER_BYTES
cdef double _LATEST_TIME
cdef tuple _RULES
cdef list _NO_REST

@cython.final
cdef class Place:
    cdef readonly object reached, done
    cdef readonly bint in_step, is_counted
    cdef readonly tuple passes

@cython.final
cdef class Letter:
    cdef readonly object number, status, cause
    cdef readonly Place place
    cdef readonly tuple names, notes
    cdef readonly bytes body
    cdef public object rank

cpdef bytes pack_rows(list[StepRow] rows, long long era, dict numbers)
cpdef list unpack_rows(bytes body, list names, RowWriter writer)
@cython.locals(
    row=StepRow, columns=list, at=Py_ssize_t, end=Py_ssize_t, start=Py_ssize_t,
    size=Py_ssize_t, labels=Py_ssize_t, place=Py_ssize_t, kind=Py_ssize_t, is_sound=bint,
    labelled_at=Py_ssize_t, moment=cython.longlong, time=double,
)
cdef list _rows_in(const long long[::1] whole, const double[::1] real, list names, RowWriter writer)
cdef bint _same_labels(
    const long long[::1] whole, Py_ssize_t first, Py_ssize_t second, Py_ssize_t size
) noexcept
@cython.locals(series=Series, number=cython.longlong, code=Py_ssize_t)
cdef Column _column(long long label, list names)
@cython.locals(at=Py_ssize_t, size=Py_ssize_t, asks_size=Py_ssize_t, system_size=Py_ssize_t)
cpdef decode_mailbox(bytes data, ack=*)
@cython.locals(
    body_at=Py_ssize_t, rest_size=Py_ssize_t, body_size=Py_ssize_t, head=tuple, last=tuple, rest=list
)
cdef Letter _joined_letters(bytes data, Py_ssize_t at, ack)
