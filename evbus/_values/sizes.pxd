cpdef leading_dimension(item, int depth=*)
