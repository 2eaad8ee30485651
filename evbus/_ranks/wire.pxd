cimport cython
from evbus._values.points cimport Point, Series, StepRow, new_point

cpdef bytes pack_rows(list[StepRow] rows, long long era, dict numbers)
@cython.locals(row=StepRow, moment=cython.longlong, time=double, value=double, weight=double)
cpdef list unpack_rows(bytes body, names)
