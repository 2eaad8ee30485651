from evbus._values.points cimport Point, StepRow, is_finite

cdef object _dumps

cpdef bytes encode(list[StepRow] rows, attempt)
