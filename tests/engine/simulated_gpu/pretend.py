"""Stand-ins for CUDA's streams and graphs, on CPU tensors. They are only as true as what is written here."""

import contextlib
import itertools
import threading
from unittest import mock

import torch
from torch.cuda._sanitizer import EventHandler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Watching(TorchDispatchMode):
    """Calls `see` with each operation that is not a view, its arguments and its result."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.see(operation, args, kwargs or {}, result)
        return result


class Streams:
    """Tells torch's own CUDA sanitizer of each kernel and each wait. `races` names the kernels that it objects to."""

    def __init__(self):
        self.sanitizer = EventHandler()
        self.numbers = itertools.count()
        self.races = []
        self._alive = []  # So that no address is used twice.
        self._thread = threading.local()
        self.default = Stream(self)

    def current(self):
        return getattr(self._thread, "stream", self.default)

    def launch(self, stream, name, reads=(), writes=()):
        self._alive += [*reads, *writes]
        read, written = ({t.untyped_storage().data_ptr() for t in group if t.numel()} for group in (reads, writes))
        names = {address: [] for address in read | written}
        if self.sanitizer._handle_kernel_launch(stream.number, read - written, written, set(), name, names):
            self.races.append(name)

    @contextlib.contextmanager
    def use(self, stream):
        def see(operation, args, kwargs, result):
            self.launch(self.current(), str(operation), tensors_in((args, kwargs)), tensors_in(result))

        before, self._thread.stream = self.current(), stream
        with Watching(see):
            yield
        self._thread.stream = before

    def installed(self):
        return mock.patch.multiple(
            torch.cuda, Stream=lambda: Stream(self), current_stream=self.current, stream=self.use
        )


class Stream:
    def __init__(self, streams):
        self._streams = streams
        self.number = next(streams.numbers)
        streams.sanitizer._handle_stream_creation(self.number)

    def record_event(self):
        event = next(self._streams.numbers)
        self._streams.sanitizer._handle_event_creation(event)
        self._streams.sanitizer._handle_event_record(event, self.number)
        return event

    def wait_event(self, event):
        self._streams.sanitizer._handle_event_wait(event, self.number)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self._streams.sanitizer._handle_stream_synchronization(self.number)


class Graphs:
    """As in CUDA, a replay repeats the captured kernels on the same memory, with the same numbers and no Python."""

    def __init__(self):
        self.capturing = None
        self.log = []

    def _see(self, operation, args, kwargs, result):
        if self.capturing is not None:
            if operation is torch.ops.aten._local_scalar_dense.default:
                raise RuntimeError("called a synchronizing CUDA operation")
            self.capturing.kernels.append((operation, args, kwargs, result))

    def installed(self):
        return mock.patch.multiple(
            torch.cuda,
            CUDAGraph=lambda: Graph(self),
            stream=lambda _: Watching(self._see),
            is_current_stream_capturing=lambda: self.capturing is not None,
            **dict.fromkeys(["Stream", "current_stream", "synchronize", "empty_cache"], mock.DEFAULT),
            **dict.fromkeys(["graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode"], mock.DEFAULT),
        )


class Graph:
    def __init__(self, graphs):
        self._graphs = graphs
        self.kernels = []

    def capture_begin(self, pool, capture_error_mode):
        assert self._graphs.capturing is None
        self._graphs.capturing = self

    def capture_end(self):
        assert self._graphs.capturing is self
        self._graphs.capturing = None

    @torch.no_grad()
    def replay(self):
        self._graphs.log.append("segment")
        for operation, args, kwargs, captured in self.kernels:
            for memory, value in zip(tensors_in(captured), tensors_in(operation(*args, **kwargs)), strict=True):
                memory.copy_(value)
