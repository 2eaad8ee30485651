cimport cython
from evbus._values.points cimport Column, Point

cdef long long _STEP_BITS

@cython.final
cdef class Block:
    cdef double[::1] values, weights
    cdef Py_ssize_t capacity, used

@cython.final
cdef class StepRow:
    cdef public long long step
    cdef readonly double time
    cdef public str kind
    cdef readonly list[Column] columns
    cdef readonly Py_ssize_t size
    cdef Block block
    cdef Py_ssize_t start
    cdef public int ranks
    cdef readonly bint is_finite, is_pass
    cdef public bint is_partial, is_provisional
    cpdef double value(self, Py_ssize_t place) noexcept
    cpdef double weight(self, Py_ssize_t place) noexcept
    @cython.locals(point=Point)
    cpdef Point point(self, Py_ssize_t place)
    cpdef read(self, Py_ssize_t place, Point into)

@cython.final
cdef class RowWriter:
    cdef Py_ssize_t _block_points, _size
    cdef Block _block
    cdef list _columns
    cdef bint _are_columns_new, _is_finite
    cpdef int begin(self, Py_ssize_t most) except -1
    cpdef expect(self, list columns)
    @cython.locals(at=Py_ssize_t)
    cpdef int add(self, Column column, double value, double weight) except -1
    @cython.locals(column=Column, weight=double)
    cdef add_pairs(self, list columns, const double[::1] numbers, Py_ssize_t start)
    cpdef StepRow end(self, long long step, double time, str kind)
    cdef int _add_column(self, Column column) except -1
    @cython.locals(row=StepRow)
    cdef StepRow _end(self, long long step, double time, str kind)

@cython.locals(writer=RowWriter)
cpdef StepRow row_of(long long step, double time, list[Point] points, str kind=*)
@cython.locals(count=Py_ssize_t)
cpdef Py_ssize_t count_points(list[StepRow] rows) except? -1
@cython.locals(last=cython.longlong)
cpdef long long last_step(list[StepRow] rows) except? -1

@cython.final
cdef class ByRank:
    cdef list[StepRow] _rows
    cdef readonly Py_ssize_t count, points
    cdef StepRow get(self, Py_ssize_t rank)
    @cython.locals(earlier=StepRow)
    cdef put(self, Py_ssize_t rank, StepRow row)
    cdef list rows(self)
    cpdef list ranks(self)
    cpdef bint has_all(self, list ranks) except? -1
    cpdef Py_ssize_t gaps(self) noexcept
