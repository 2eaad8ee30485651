cimport cython
from evbus._values.points cimport Point, Series
from evbus._values.rows cimport RowWriter, StepRow

cpdef bytes pack_rows(list[StepRow] rows, long long era, dict numbers)
@cython.locals(writer=RowWriter, series=Series, moment=cython.longlong, time=double, value=double, weight=double)
cpdef list unpack_rows(bytes body, names)
