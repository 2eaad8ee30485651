cimport cython
from cpython.time cimport perf_counter_ns
from evbus._bus.compact cimport Compact, stamp
from evbus._bus.dispatcher cimport Dispatcher

cdef class Timeline

@cython.final
cdef class RunState:
    cdef readonly Dispatcher dispatcher
    cdef readonly object names, axes, loop_numbers, feedback
    cdef object _clock
    cdef bint _is_real_clock
    cdef readonly dict last_pass, batch_passes
    cdef public long long step, bare_logs, lost_values
    cdef public object bare_steps, look_for_ranks
    cdef public double watch_s
    cdef public Timeline driver
    cdef public bint merges_all_ranks, has_trained, has_evaluated, may_count_from_0
    cdef readonly set mistakes, forward_sums
    cdef set _reasons
    cdef readonly long long sets
    cdef long long _done, _jumped_to, _stride
    cdef bint _was_loaded
    cdef object _left
    cpdef double clock(self) except? -1
    cpdef drive(self, long long stride)
    cpdef begin_next_at(self, long long step)

@cython.final
cdef class Timeline:
    cdef readonly RunState state
    cdef public double breaks_s, progress_at, left_at
    cdef public long long edges, inner_step, inner_batches
    cdef public object thread, trainer, last_loop, device_times, scope, span
    cpdef double training_time(self) except? -1
