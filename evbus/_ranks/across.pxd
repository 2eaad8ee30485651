cimport cython
from evbus._values.points cimport Point, Series, combined, new_point

@cython.locals(
    point=Point, total=double, weights=double, longest=double, value=double, weight=double
)
cpdef Point combine(list[Point] points)
