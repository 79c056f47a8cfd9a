"""A table's rows as NumPy arrays."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psd import _abi
from psd._abi import Error, InvalidError, lib
from psd._spec import TableSpec, c_optimizer

if TYPE_CHECKING:
    from psd._client import Client

CHUNK_BYTES = 32 << 20


class Rows(NamedTuple):
    keys: NDArray[np.uint64]
    weights: NDArray[np.float32]
    state: NDArray[np.float32]


def _as_keys(keys: ArrayLike) -> NDArray[np.uint64]:
    """A negative key is taken as its two's complement, as in an int64 tensor."""
    array = np.asarray(keys)
    if array.dtype.kind not in "iu":
        # NumPy makes floats of an empty list, and of one with keys on both sides of 2^63.
        array = np.asarray(keys, dtype=object)
        if not all(type(key) is int and -(2**63) <= key < 2**64 for key in array.flat):
            raise InvalidError("keys must be integers of at most 64 bits")
        array = np.asarray(array % 2**64)
    return array.astype(np.uint64, order="C", copy=False)


def _as_floats(what: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    array = np.ascontiguousarray(values, dtype=np.float32)
    if array.shape != shape:
        raise InvalidError(f"{what} have shape {array.shape}, and these keys need {shape}")
    return array


class Table:
    """An open table, from Client.table. Results have the shape of the keys, plus a last axis."""

    def __init__(self, client: "Client", name: str) -> None:
        self.client = client
        self.name = name
        self._handle: int | None = None
        self._tickets: set[int] = set()  # those that are open
        self._scans: set[int] = set()
        self._limits = 0, 0

    def __repr__(self) -> str:
        return f"<psd.Table {self.name!r}>"

    def _open(self, spec: TableSpec | None) -> int | None:
        handle = ctypes.c_void_p()
        name = _abi.text("the table's name", self.name)
        c_spec = spec and ctypes.byref(spec._to_c())
        self.client._call(lib.psd_table_open, name, c_spec, ctypes.byref(handle))
        is_new, self._handle = handle.value != self._handle, handle.value
        if is_new and any(self._limits):
            self.limit_cache(*self._limits)
        return self._handle

    def _detach(self) -> None:
        """Lets go of the library's handle before it ends. The next use opens the name again."""
        for ticket in list(self._tickets):
            self._release(self._tickets, ticket)
        for scan in list(self._scans):
            self._close_scan(self._scans, scan)
        self._handle, self._tickets, self._scans = None, set(), set()

    def _call(self, function: Any, *arguments: Any) -> Any:
        return self.client._gate.call(function, self._handle or self._open(None), *arguments)

    def _release(self, tickets: set[int], ticket: int) -> None:
        """Ends a ticket, if it is still among the set that it was opened in. Never raises."""
        if ticket in tickets:
            tickets.discard(ticket)
            with contextlib.suppress(Error):
                self._call(lib.psd_release, ticket)

    def _close_scan(self, scans: set[int], scan: int) -> None:
        if scan in scans:
            scans.discard(scan)
            with contextlib.suppress(Error):
                self.client._gate.call(lib.psd_scan_close, scan)

    @property
    def spec(self) -> TableSpec:
        spec = _abi.TableSpec(size=ctypes.sizeof(_abi.TableSpec))
        self._call(lib.psd_table_describe, ctypes.byref(spec))
        return TableSpec._from_c(spec)

    @property
    def width(self) -> int:
        return self.spec.width

    @property
    def state_width(self) -> int:
        """Floats of optimizer state in each row."""
        return int(lib.psd_state_width(ctypes.byref(self.spec._to_c())))

    @property
    def pushes(self) -> int:
        """The optimizer steps so far, which Adam and rate decay count by."""
        return int(self._call(lib.psd_table_pushes))

    @pushes.setter
    def pushes(self, pushes: int) -> None:
        self.client._note_change(self.name)
        self._call(lib.psd_table_set_pushes, _abi.unsigned("pushes", pushes))

    def configure(self, settings: Mapping[str, float]) -> None:
        """Changes these settings of the optimizer for later updates."""
        spec = self.spec
        optimizer = c_optimizer(spec.optimizer, {**spec.settings, **settings})
        self._call(lib.psd_table_set_optimizer, ctypes.byref(optimizer))

    def limit_cache(self, device_rows: int = 0, host_rows: int = 0) -> None:
        """Caps the rows that this table keeps in each cache; 0 is no cap."""
        limits = _abi.unsigned("device_rows", device_rows), _abi.unsigned("host_rows", host_rows)
        self._call(lib.psd_table_limit_cache, *limits)
        self._limits = limits

    def _get(self, keys: ArrayLike, with_state: bool) -> tuple[Rows, NDArray[np.bool_]]:
        keys = _as_keys(keys)
        weights = np.empty((*keys.shape, self.width), np.float32)
        state = np.empty((*keys.shape, self.state_width if with_state else 0), np.float32)
        found = np.empty(keys.shape, np.bool_)
        outputs = [array.ctypes.data if array.size else None for array in (weights, state, found)]
        self._call(lib.psd_get, keys.ctypes.data, keys.size, *outputs)
        return Rows(keys, weights, state), found

    def get(self, keys: ArrayLike) -> NDArray[np.float32]:
        """The weights of these keys. A row that does not exist reads as zeros."""
        return self._get(keys, with_state=False)[0].weights

    def get_state(self, keys: ArrayLike) -> NDArray[np.float32]:
        return self._get(keys, with_state=True)[0].state

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        keys = _as_keys(keys)
        # The library reads the rows too, so they are taken a bounded part at a time.
        parts = np.array_split(keys.reshape(-1), 1 + 4 * keys.size * self.width // CHUNK_BYTES)
        found = np.concatenate([self._get(part, with_state=False)[1] for part in parts])
        return found.reshape(keys.shape)

    def __contains__(self, key: int) -> bool:
        return bool(self.contains(key))

    def set(self, keys: ArrayLike, weights: ArrayLike, state: ArrayLike | None = None) -> None:
        """Writes whole rows, with fresh optimizer state unless it is given."""
        keys = _as_keys(keys)
        weights = _as_floats("the weights", weights, (*keys.shape, self.width))
        address = None
        if state is not None:
            state = _as_floats("the states", state, (*keys.shape, self.state_width))
            address = state.ctypes.data
        self.client._note_change(self.name)
        self._call(lib.psd_set, keys.ctypes.data, keys.size, weights.ctypes.data, address)

    def scan(self) -> Iterator[Rows]:
        """Yields every row once, in batches and in no fixed order."""
        width, state_width = self.width, self.state_width
        handle = ctypes.c_void_p()
        self._call(lib.psd_scan_open, ctypes.byref(handle))
        scans, scan, rows = self._scans, handle.value or 0, _abi.Rows()
        scans.add(scan)

        def copy(pointer: Any, *shape: int) -> Any:
            array = np.empty(shape, pointer._type_)
            ctypes.memmove(array.ctypes.data, pointer, array.nbytes)
            return array

        try:
            while scan in scans:
                self.client._gate.call(lib.psd_scan_next, scan, ctypes.byref(rows))
                if not rows.count:
                    return
                yield Rows(
                    copy(rows.keys, rows.count),
                    copy(rows.weights, rows.count, width),
                    copy(rows.state, rows.count, state_width),
                )
            raise InvalidError(f'table "{self.name}" was closed, dropped or restored during a scan')
        finally:
            self._close_scan(scans, scan)

    def __iter__(self) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yields (key, weights) for every row. scan() is much faster."""
        for rows in self.scan():
            yield from zip(rows.keys.tolist(), rows.weights, strict=True)

    def _digest(self) -> tuple[int, int]:
        digest, rows = ctypes.c_uint64(), ctypes.c_uint64()
        self._call(lib.psd_digest, ctypes.byref(digest), ctypes.byref(rows))
        return digest.value, rows.value

    def digest(self) -> str:
        """A hash of all keys, weights and state that depends on neither order nor sharding."""
        return f"{self._digest()[0]:016x}"

    def count(self) -> int:
        """The number of rows. Like digest(), it has the servers read the whole table."""
        return self._digest()[1]

    def flush(self) -> None:
        """Returns once the servers hold every update so far."""
        self._call(lib.psd_flush)

    def stats(self) -> dict[str, float]:
        """This client's counters, by the names of psd_stats."""
        stats = _abi.Stats(size=ctypes.sizeof(_abi.Stats))
        self._call(lib.psd_table_stats, ctypes.byref(stats))
        return {name: getattr(stats, name) for name, _ in stats._fields_[1:]}

    def summary(self, gradient: ArrayLike = ()) -> dict[str, float]:
        """Statistics of the weights, of their rates and of `gradient`, as in psd_summary."""
        array = np.asarray(gradient, np.float32, order="C")
        result = _abi.Summary(size=ctypes.sizeof(_abi.Summary))
        self._call(lib.psd_table_summarize, array.ctypes.data, array.size, 0, ctypes.byref(result))
        return {name: getattr(result, name) for name, _ in result._fields_[1:]}
