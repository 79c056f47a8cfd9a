"""A connection to a job: its tables, steps and checkpoints."""

import atexit
import contextlib
import ctypes
import datetime
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

from numpy.typing import ArrayLike

from psd import _abi
from psd._abi import Error, InvalidError, lib, text, unsigned
from psd._dense import Dense
from psd._spec import TableSpec, c_optimizer
from psd._table import Table

T = TypeVar("T")


class TableInfo(NamedTuple):
    name: str
    spec: TableSpec
    rows: int  # on the servers, which lag behind a writer's caches until it flushes
    bytes: int


class Checkpoint(NamedTuple):
    id: str
    name: str | None
    step: int
    time: datetime.datetime
    rows: int
    bytes: int
    latest: bool  # the job resumes from this one
    damaged: bool


def _milliseconds(what: str, seconds: float | None) -> int:
    if seconds is None:
        return 0
    if not seconds > 0:
        raise InvalidError(f"{what} is {seconds}, and must be a positive number of seconds")
    return math.ceil(min(seconds * 1000, _abi.NEVER))


class Client:
    """Opens a job. The options are those of psd_options, with times in seconds.

    close() saves a checkpoint, as do the normal ends of a `with` block and of the program.
    An exception that ends either one abandons the client instead.
    """

    def __init__(
        self,
        servers: str | None = None,
        *,
        job: str | None = None,
        device: str | None = None,
        mode: str = "exclusive",
        rank: int = 0,
        ranks: int = 1,
        local_ranks: int = 1,
        device_cache_bytes: int = 0,
        host_cache_bytes: int = 0,
        threads: int = 0,
        timeout: float | None = None,
        checkpoint: str | None = None,
        live: bool = False,
        max_age: float | None = None,
        staleness: int = 0,
        warm_start: bool = False,
        checkpoint_interval: float | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = {name: value for name, value in locals().items() if name != "self"}
        self.job = job or "default"
        self.read_only = mode == "read-only"
        self.shares = mode in ("shared", "direct", "synchronous")  # its keys, with others
        self.rank, self.ranks = rank, ranks
        self._pid = os.getpid()
        self._handle: int | None = None
        self._gate = _abi.Gate(is_open=False)
        self._tables: dict[str, Table] = {}
        self._changes = 0  # goes up whenever rows change
        self._changed_at: dict[str | None, int] = {}  # by table; None stands for all
        self._step: int | None = None  # the step that this program has declared or restored
        self._after_steps: list[Callable[[], None]] = []  # pull dense parameters
        self._torch: Any = None  # what psd.torch keeps for this client
        self._connect()
        self.device: str = lib.psd_device(self._handle).decode()

    def _connect(self) -> None:
        given = self._options
        options = _abi.Options(
            size=ctypes.sizeof(_abi.Options),
            mode=_abi.choice("the mode", given["mode"], _abi.MODES),
            live=given["live"],
            warm_start=given["warm_start"],
            timeout_ms=_milliseconds("timeout", given["timeout"]),
            checkpoint_interval_ms=_milliseconds(
                "checkpoint_interval", given["checkpoint_interval"]
            ),
            max_age_ms=_milliseconds("max_age", given["max_age"]),
            interrupted=_abi.INTERRUPTED,
        )
        for name in "servers", "job", "device", "checkpoint", "key_file":
            setattr(options, name, text(name, given[name]))
        for name in "rank", "ranks", "local_ranks", "threads", "staleness":
            setattr(options, name, unsigned(name, given[name], 32))
        for name in "device_cache_bytes", "host_cache_bytes":
            setattr(options, name, unsigned(name, given[name]))
        handle = ctypes.c_void_p()
        try:
            _abi.Gate().call(lib.psd_open, ctypes.byref(options), ctypes.byref(handle))
        finally:
            self._handle = handle.value
            if self._handle:
                self._gate.is_open = True
                atexit.register(self._at_exit, getattr(sys, "last_value", None))

    def _at_exit(self, earlier_exception: BaseException | None) -> None:
        # At a prompt, an uncaught exception is not the end of the program.
        crashed = getattr(sys, "last_value", None) is not earlier_exception
        self._end(lib.psd_abandon if crashed and not hasattr(sys, "ps1") else lib.psd_close)

    def _end(self, function: Any) -> None:
        if not self._handle or self._pid != os.getpid():
            return
        self._detach_tables()
        self._gate.shut()
        handle, self._handle = self._handle, None
        atexit.unregister(self._at_exit)
        if handle:  # unless another thread has ended it meanwhile
            _abi.Gate().call(function, handle)

    def _detach_tables(self) -> None:
        for table in self._tables.values():
            table._detach()

    def close(self) -> None:
        """Saves a checkpoint if anything has changed. Closing again does nothing."""
        self._end(lib.psd_close)

    def abandon(self) -> None:
        """Closes without saving: the job goes back to its last checkpoint."""
        self._end(lib.psd_abandon)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if exception is None or (isinstance(exception, SystemExit) and not exception.code):
            self.close()
        else:
            self.abandon()

    def __repr__(self) -> str:
        return f"<psd.Client of job {self.job!r} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a psd.Client cannot be copied or pickled: open one in each process")

    def _call(self, function: Any, *arguments: Any) -> Any:
        return self._gate.call(function, self._handle, *arguments)

    def _note_change(self, table: str | None) -> None:
        self._changes = self._changed_at[table] = self._changes + 1

    def _last_change(self, table: str) -> int:
        return max(self._changed_at.get(table, 0), self._changed_at.get(None, 0))

    def _list(self, function: Any, struct: Any, convert: Callable[[Any], T]) -> list[T]:
        items: list[T] = []

        def visit(_: object, item: Any) -> int:
            items.append(convert(item.contents))
            return 0

        visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(struct))
        self._call(function, visitor(visit), None)
        return items

    def table(self, name: str, width: int | TableSpec | None = None, **spec: Any) -> Table:
        """Opens a table. Given a TableSpec or its fields, a writer creates it if it is absent."""
        if spec and (width is None or isinstance(width, TableSpec)):
            raise TypeError(f"{', '.join(spec)} can only be given together with a width")
        table = self._tables.get(name) or Table(self, name)
        table._open(
            width if width is None or isinstance(width, TableSpec) else TableSpec(width, **spec)
        )
        return self._tables.setdefault(name, table)

    def dense(
        self,
        name: str,
        initial: ArrayLike,
        optimizer: str = "sgd",
        settings: Mapping[str, float] | None = None,
        *,
        send_every: int = 0,
    ) -> Dense:
        """Opens a dense array shaped like `initial`, which is also its value if it is new."""
        array = Dense(self, name, initial, c_optimizer(optimizer, settings or {}), send_every)
        array._open(None)
        if name in self._tables:
            self._tables[name]._detach()
        self._tables[name] = array
        return array

    def tables(self) -> list[TableInfo]:
        def convert(info: Any) -> TableInfo:
            spec = TableSpec._from_c(info.spec)
            return TableInfo(info.name.decode(), spec, info.rows, info.bytes)

        return self._list(lib.psd_table_list, _abi.TableInfo, convert)

    def _edit(self, function: Any, *names: str) -> None:
        if names[0] in self._tables:
            self._tables[names[0]]._detach()
        for name in names:
            self._note_change(name)
        self._call(function, *(text("the table's name", name) for name in names))

    def drop_table(self, name: str) -> None:
        self._edit(lib.psd_table_drop, name)

    def rename_table(self, name: str, new_name: str) -> None:
        self._edit(lib.psd_table_rename, name, new_name)

    def clone_table(self, name: str, new_name: str, *, with_rows: bool = True) -> None:
        names = (text("the table's name", each) for each in (name, new_name))
        self._note_change(new_name)
        self._call(lib.psd_table_clone, *names, with_rows)

    def step(self, step: int, state: bytes = b"") -> None:
        """Declares a step complete, from 1. `state` is saved with a checkpoint of this step."""
        if not isinstance(state, bytes):
            raise TypeError(f"the state must be bytes, not {type(state).__name__}")
        self._declare(unsigned("the step", step), state)

    def _declare(self, step: int, state: bytes) -> None:
        try:
            self._gate.call(lib.psd_step, self._handle, step, state, len(state))
            self._step = step
        except (Error, KeyboardInterrupt):
            with contextlib.suppress(Error):  # a client that has lost its job cannot tell
                if self._handle and self.last_step == step:  # some errors leave the step done
                    self._step = step
                    self._pull_dense()
            raise
        if self._after_steps:
            self._pull_dense()

    def _pull_dense(self) -> None:
        for pull in self._after_steps:
            pull()

    def finish_pass(self) -> None:
        """A synchronous rank waits while the others step on; a shared one sends its changes."""
        self._call(lib.psd_finish_pass)
        if self._step is not None:
            self._step = self.last_step
        self._pull_dense()

    @property
    def last_step(self) -> int:
        """The last complete step; at first, that of the checkpoint that the job stands at."""
        step = ctypes.c_uint64()
        self._call(lib.psd_last_step, ctypes.byref(step), None, None)
        return step.value

    @property
    def last_state(self) -> bytes:
        state, size = ctypes.c_void_p(), ctypes.c_size_t()
        self._call(lib.psd_last_step, None, ctypes.byref(state), ctypes.byref(size))
        return ctypes.string_at(state, size.value) if size.value else b""

    def checkpoint(self, name: str | None = None, *, wait: bool = True) -> None:
        """Saves the job as of its last step. Without `wait`, see wait_for_checkpoint."""
        function = lib.psd_checkpoint if wait else lib.psd_checkpoint_begin
        self._call(function, text("the checkpoint's name", name))

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable, or raises what went wrong with it."""
        self._call(lib.psd_checkpoint_wait)

    def checkpoints(self) -> list[Checkpoint]:
        """The job's checkpoints, oldest first."""

        def convert(info: Any) -> Checkpoint:
            return Checkpoint(
                info.id.decode(),
                info.name.decode() if info.name else None,
                info.step,
                datetime.datetime.fromtimestamp(info.time, datetime.timezone.utc),
                info.rows,
                info.bytes,
                info.latest,
                info.damaged,
            )

        return self._list(lib.psd_checkpoint_list, _abi.CheckpointInfo, convert)

    def restore(self, checkpoint: str | None = None) -> None:
        """Takes the job back to a checkpoint, by name or id; by default the latest."""
        self._detach_tables()
        self._note_change(None)
        self._call(lib.psd_checkpoint_restore, text("the checkpoint's name", checkpoint))
        self._step = None

    def fork(
        self,
        job: str,
        checkpoint: str | None = None,
        *,
        optimizers: Mapping[str, TableSpec] | None = None,
    ) -> None:
        """Makes a new job from a checkpoint.

        The tables named in `optimizers` take that spec's optimizer and settings, with fresh state.
        """
        changes = [
            _abi.ForkChange(text("the table's name", name), c_optimizer(s.optimizer, s.settings))
            for name, s in (optimizers or {}).items()
        ]
        names = text("the checkpoint's name", checkpoint), text("the job's name", job)
        array = (_abi.ForkChange * len(changes))(*changes)
        self._call(lib.psd_checkpoint_fork, *names, array, len(changes))

    def drop_checkpoint(self, checkpoint: str) -> None:
        self._call(lib.psd_checkpoint_drop, text("the checkpoint's name", checkpoint))
