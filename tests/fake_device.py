"""A simulated CUDA: work is queued on streams, and runs only when a test lets it.

It stands in for torch's tensors, streams, events and pinned memory, so evbus's own code runs
unchanged. Whatever would wait for a real device, or upset one, is noted in `violations`.
"""

import contextlib
import threading
from collections import deque

import torch
from torch.utils._pytree import tree_map

aten = torch.ops.aten
VIEWS = {aten.detach.default, aten.view.default, aten.reshape.default, aten.alias.default}
KERNELS = {aten.stack.default, aten._to_copy.default, aten.to.dtype}


class Stream:
    def __init__(self, gpu, index):
        self.gpu, self.index = gpu, index
        self.work = deque()
        self.now = 0.0  # on the device's clock, where its last work ended

    def launch(self, work, seconds=0.0):
        self.gpu.check(self.index)
        if self.gpu.capturing:
            self.gpu.violate("work was captured into a graph")
        self.work.append((work, seconds, self.gpu.host_clock()))

    def query(self):
        self.gpu.check(self.index)
        return not self.work

    def run(self, count=None):
        for _ in range(len(self.work) if count is None else count):
            work, seconds, launched = self.work.popleft()
            self.now = max(self.now, launched) + seconds
            work()


class Tensor(torch.Tensor):
    """`data_on_device` is what the device holds now, which the host may not look at."""

    @staticmethod
    def __new__(cls, gpu, data, index):
        self = cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device=f"cuda:{index}")
        self.gpu, self.data_on_device, self.index = gpu, data, index
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        self.gpu.violate("sync: repr")

    def tolist(self):
        self.gpu.violate("sync: tolist")

    def write(self, value):
        """In place, in stream order."""
        write = self.data_on_device.copy_ if torch.is_tensor(value) else self.data_on_device.fill_
        self.gpu.stream_of(self.index).launch(lambda: write(value))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        found = []

        def unwrap(each):
            if isinstance(each, cls):
                found.append(each)
                return each.data_on_device
            return each

        plain = tree_map(unwrap, args)
        gpu, index = found[0].gpu, found[0].index
        gpu.check(index)
        if op in VIEWS:
            with torch.inference_mode(found[0].is_inference()):
                return cls(gpu, op(*plain, **kwargs), index)
        stream = gpu.stream_of(index)
        if op is aten.copy_.default and not isinstance(args[0], cls):
            slot, source = plain[:2]
            is_async = args[2:] == (True,) or kwargs.get("non_blocking")
            if not (is_async and slot.untyped_storage().data_ptr() in gpu.pinned):
                gpu.violate("sync: a blocking or unpinned copy")
            if slot.dtype != source.dtype or slot.shape != source.shape:
                gpu.violate("a copy that needs a kernel")
            gpu.launches.append("copy")
            stream.launch(lambda: slot.copy_(source))
            return args[0]
        if op not in KERNELS or "device" in kwargs:
            gpu.violate(f"sync or unknown operation: {op}")
        gpu.launches.append(op.__name__.split(".")[0])
        with torch.inference_mode(False):
            out = torch.full_like(op(*plain, **kwargs), 77)
        stream.launch(lambda: out.copy_(op(*plain, **kwargs)))
        return cls(gpu, out, index)


class Gpu:
    def __init__(self, monkeypatch):
        self.violations, self.launches, self.pinned = [], [], set()
        self.used = set()  # the devices where the program has a context
        self.current = 0
        self.capturing = False
        self.events_made = 0
        self.host_clock = lambda: 0.0
        self.streams = [Stream(self, 0), Stream(self, 1)]
        self._current_streams = self.streams[:]
        self._thread = threading.current_thread()
        self._empty = torch.empty
        monkeypatch.setattr(torch, "empty", self._allocate)
        for name, stand_in in {
            "_lazy_init": lambda: None,
            "is_initialized": lambda: bool(self.used),
            "device_count": lambda: 2,
            "current_device": lambda: self.current,
            "current_stream": self.stream_of,
            "device": self._select,
            "is_current_stream_capturing": self._is_capturing,
            "memory_stats_as_nested_dict": self._memory,
            "Event": lambda *, enable_timing: Event(self),
            "synchronize": lambda *_: self.violate("sync: synchronize"),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    def tensor(self, value, dtype=torch.float32, index=0, shape=()):
        """It holds rubbish until the kernel that computes it has run."""
        self.used.add(index)
        with torch.inference_mode(False):
            tensor_data = torch.full(shape, 33).to(dtype)
        tensor = Tensor(self, tensor_data, index)
        tensor.write(value)
        return tensor

    def kernel(self, seconds, index=0):
        self.used.add(index)
        self.stream_of(index).launch(lambda: None, seconds)

    def run(self):
        for stream in self.streams:
            stream.run()

    def stream_of(self, index):
        return self._current_streams[index]

    @contextlib.contextmanager
    def side_stream(self):
        before, self._current_streams[0] = self._current_streams[0], Stream(self, 0)
        self.streams.append(self._current_streams[0])
        yield self.streams[-1]
        self._current_streams[0] = before

    @contextlib.contextmanager
    def capture(self):
        self.capturing = True
        yield
        self.capturing = False

    def violate(self, what):
        self.violations.append(what)
        raise AssertionError(what)

    def check(self, index):
        if threading.current_thread() is not self._thread:
            self.violate(f"a device call on {threading.current_thread().name}")
        if index not in self.used:
            self.violate(f"a context on device {index}")

    def _is_capturing(self):
        self.check(self.current)
        return self.capturing

    @contextlib.contextmanager
    def _select(self, index):
        self.check(index)
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def _memory(self, index):
        held = 1 if index in self.used else 0
        sizes = {"allocated_bytes": 1000 * held, "reserved_bytes": 4000 * held}
        return {name: {"all": {"current": size}} for name, size in sizes.items()}

    def _allocate(self, *shape, pin_memory=False, **options):
        tensor = self._empty(*shape, **options)
        if pin_memory:
            self.check(self.current)
            if self.capturing:
                self.violate("pinned memory was allocated during a capture")
            self.pinned.add(tensor.untyped_storage().data_ptr())
        return tensor


class Event:
    def __init__(self, gpu):
        self.gpu, self.at, self.is_pending = gpu, None, False
        gpu.events_made += 1

    def record(self, stream):
        def reached():
            self.at, self.is_pending = stream.now, False

        if self.is_pending:
            self.gpu.violate("an event was reused before it was read")
        self.is_pending = True
        self.gpu.launches.append("event")
        stream.launch(reached)

    def query(self):
        self.gpu.check(self.gpu.current)
        if self.gpu.capturing:
            self.gpu.violate("an event was queried during a capture")
        return not self.is_pending

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            self.gpu.violate("an event was read early")
        return (end.at - self.at) * 1000
