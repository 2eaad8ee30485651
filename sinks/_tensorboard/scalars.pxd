cimport cython
from evbus._values.points cimport Column
from evbus._values.rows cimport StepRow

ctypedef unsigned long long uint64

cdef Py_ssize_t _FRAME_WORDS
cdef uint64 _CRC_MASK, _WORD, _MORE

@cython.final
cdef class Tag:
    cdef readonly str name
    cdef readonly bytes blank
    cdef readonly long long last
    cdef long long kept
    cdef Py_ssize_t words

@cython.final
cdef class Blank:
    cdef list columns
    cdef list[Tag] tags
    cdef bytes record

@cython.final
cdef class ScalarEncoder:
    cdef readonly dict[str, Tag] tags
    cdef readonly long long highest_step
    cdef readonly double latest_time
    cdef object _new_tag
    cdef dict[tuple, Blank] _blanks
    cdef Py_ssize_t _blank_words
    cdef Blank _blank
    cpdef Tag tag(self, str name)
    @cython.locals(row=StepRow, blank=Blank)
    cpdef bytearray encode(self, list[StepRow] rows, list late)
    @cython.locals(tag=Tag)
    cpdef keep_last(self)
    @cython.locals(tag=Tag)
    cpdef forget_last(self)
    @cython.locals(blank=Blank)
    cdef Blank _blank_for(self, StepRow row)
    @cython.locals(tags=list[Tag])
    cdef bint _move_on(self, StepRow row) except? -1

cdef uint64 _spread(uint64 bits) noexcept
@cython.locals(
    floats=cython.float[::1], words=cython.uint[::1], time=cython.double[::1],
    time_words=cython.uint[::1], at=Py_ssize_t, start=Py_ssize_t, row=StepRow, blank=Blank,
    step=uint64, crc=uint64, content=bytes, filled=cython.p_char,
)
cdef _fill(bytearray buffer, list[StepRow] rows, list[Blank] blanks)
