cimport cython
from evbus._values.points cimport Point, StepRow

ctypedef unsigned long long uint64

cdef object _pack_head
cdef Py_ssize_t _FRAME_BYTES, _HEAD_BYTES
cdef bytes _NO_CRC
cdef uint64 _CRC_MASK, _WORD

@cython.final
cdef class Tag:
    cdef readonly str name
    cdef readonly bytes blank
    cdef readonly long long first, last
    cdef long long kept

@cython.final
cdef class ScalarEncoder:
    cdef readonly dict[str, Tag] tags
    cdef readonly long long highest_step
    cdef object _new_tag
    cpdef Tag tag(self, str name)
    cpdef bytearray encode(self, list[StepRow] rows, list late)
    @cython.locals(tag=Tag)
    cpdef keep_last(self)
    @cython.locals(tag=Tag)
    cpdef forget_last(self)
    @cython.locals(head=Py_ssize_t, size=Py_ssize_t, behind=StepRow)
    cdef _lay_out(self, StepRow row, list pieces, list points, list late)

@cython.locals(varint=uint64, byte=uint64, index=int)
cpdef uint64 _padded(long long number, int width)
@cython.locals(low=uint64, more=uint64)
cdef bytes _head(long long step, double time, Py_ssize_t summary_bytes)
@cython.locals(
    floats=cython.float[::1], words=cython.uint[::1], start=Py_ssize_t, end=Py_ssize_t,
    index=Py_ssize_t, piece=bytes, point=Point, crc=uint64,
)
cdef _fill(bytearray buffer, list pieces, list points)
