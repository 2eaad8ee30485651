cimport cython
from cpython.contextvars cimport get_value
from evbus._bus.compact cimport BatchEnded, Compact, Logged, LoopInfo, StepBegan, stamp
from evbus._loop.state cimport RunState, Timeline
from evbus._values.names cimport Prefix
from evbus._values.sizes cimport Sizer

cdef object _last_scope
cdef long long _NEAR_STEPS
cdef double _UNKNOWN

cdef class Loop

cdef class Scope:
    cdef readonly RunState state
    cdef readonly Timeline timeline
    cdef readonly Scope parent
    cdef readonly Prefix prefix
    cdef readonly LoopInfo in_pass, result_of
    cdef readonly double weight
    cdef readonly bint is_entered, is_closed, is_feedback
    cdef public bint awaits_weight, may_evaluate, is_left
    cdef public object pause
    cdef readonly long long background
    cdef readonly object timer, size_doubt
    cdef public dict other_runs
    cdef readonly list held_spans, logged
    cdef public Loop open_pass, training
    cdef place(self, Logged event, long long step)
    cpdef end_pass(self)
    cpdef look_for_device(self)

cdef class Loop(Scope):
    cdef readonly LoopInfo info
    cdef readonly bint is_timed, in_batch, in_step, names_other_steps, has_weighed_in_doubt
    cdef public bint weights_matter
    cdef public double size
    cdef public long long announced, usual_calls
    cdef double _began, _last_edge, _data_s, _moved_s
    cdef long long _batches, _edges, _looked_at
    cdef object _owner
    cdef list _held
    @cython.locals(behind=cython.longlong, stride=cython.longlong)
    cdef place(self, Logged event, long long step)
    cpdef look_for_device(self)
    cpdef find_new_parent(self)
    cpdef look_at_gradients(self)
    @cython.locals(size=cython.longlong)
    cpdef double size_of(self, batch, Sizer sizer) except? -1
    cpdef double model_time(self) except? -1
    cpdef enter(self)
    @cython.locals(last=Scope)
    cpdef leave(self)
    cpdef fetch(self)
    @cython.locals(now=double, event=StepBegan)
    cpdef begin(self, double size, original=*)
    @cython.locals(now=double, event=BatchEnded)
    cpdef end(self, bint ends_step, original=*)
    @cython.final
    cdef _release_spans(self)

@cython.locals(scope=Scope)
cpdef Scope current(RunState state)
cpdef Scope own_scope(RunState state)
@cython.locals(scope=Scope)
cpdef Scope scope_for_loop(RunState state, split)
cdef Scope _of_run(Scope last, RunState state)
cdef Scope _entered(Scope scope)
cdef _warn_if_it_moves_a_loop(Timeline driver, long long step)
cdef bint _is_within(Scope scope, Loop loop) noexcept
