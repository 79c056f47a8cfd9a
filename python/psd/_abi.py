"""psd.h and shim.h for ctypes, which releases the GIL in every call. A test holds it to them."""

import ctypes
import operator
import os
import signal
import struct
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from threading import get_ident, main_thread
from time import monotonic, sleep
from typing import Any

# The shim links libpsd, so both libraries' symbols are found through it.
lib = ctypes.CDLL(str(Path(__file__).parent / "lib" / "libpsd_python.so"))


def _lines(symbol: str) -> list[str]:
    return (c_char_p.in_dll(lib, symbol).value or b"").decode().splitlines()


ERRORS = {int(code): name for name, code in map(str.split, _lines("psd_python_errors"))}
MODES = ("exclusive", "read-only", "shared", "direct", "synchronous")
OPTIMIZERS = ("sgd", "adagrad", "rowwise-adagrad", "adam", "ctr")
INITIALIZERS = ("constant", "uniform", "normal")
MAX_SLOTS = 4096
PYTHON_ENOMEM = -1000
NEVER = 2**32 - 1

SETTINGS = (
    *("rate", "epsilon", "initial_accumulator", "rate_decay", "beta1", "beta2"),
    *(f"ctr.{name}" for name in ("nonclick_weight", "click_weight", "threshold", "vector_range")),
    *(
        f"ctr.{part}.{name}"
        for part in ("scalar", "vector")
        for name in ("rate", "initial_g2sum", "min", "max")
    ),
)

STRUCTS: dict[str, Any] = {}


def _struct(c_name: str, /, **fields: Any) -> Any:
    STRUCTS[c_name] = type(c_name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return STRUCTS[c_name]


Options = _struct(
    "psd_options",
    size=c_size_t,
    servers=c_char_p,
    job=c_char_p,
    device=c_char_p,
    mode=c_int,
    rank=c_uint32,
    ranks=c_uint32,
    local_ranks=c_uint32,
    device_cache_bytes=c_uint64,
    host_cache_bytes=c_uint64,
    threads=c_uint32,
    timeout_ms=c_uint32,
    checkpoint=c_char_p,
    live=c_bool,
    warm_start=c_bool,
    checkpoint_interval_ms=c_uint32,
    key_file=c_char_p,
    interrupted=c_void_p,
    interrupted_context=c_void_p,
    staleness=c_uint32,
    max_age_ms=c_uint32,
)
Optimizer = _struct("psd_optimizer", kind=c_int, **dict.fromkeys(SETTINGS, c_double))
Initializer = _struct("psd_initializer", kind=c_int, a=c_float, b=c_float)
TableSpec = _struct(
    "psd_table_spec",
    size=c_size_t,
    width=c_uint32,
    optimizer=Optimizer,
    initializer=Initializer,
    seed=c_uint64,
    has_padding_key=c_bool,
    padding_key=c_uint64,
    admit_after=c_uint32,
)
DenseSpec = _struct(
    "psd_dense_spec",
    size=c_size_t,
    count=c_size_t,
    optimizer=Optimizer,
    initial=c_void_p,
    send_every=c_uint32,
)
PushOptions = _struct("psd_push_options", size=c_size_t, batch_size=c_uint32, scale=c_float)
Summary = _struct(
    "psd_summary",
    size=c_size_t,
    weights=c_uint64,
    **dict.fromkeys(("mean_value", "max_value", "mean_gradient", "max_gradient"), c_double),
    **dict.fromkeys(("min_rate", "mean_rate", "max_rate"), c_double),
)
TableInfo = _struct("psd_table_info", name=c_char_p, spec=TableSpec, rows=c_uint64, bytes=c_uint64)
Slot = _struct("psd_python_slot", feature=c_size_t, column=c_size_t, key_add=c_uint64, mean=c_bool)
Layout = _struct("psd_python_layout", slots=POINTER(Slot), slot_count=c_size_t, key_uses=c_size_t)
# These two are made in every step, and packing is several times quicker than ctypes.
BAGS = struct.Struct("PNPNP????4x")  # psd_python_bags
GRADIENT = struct.Struct("QPPN")  # psd_python_gradient
Rows = _struct(
    "psd_rows",
    count=c_size_t,
    keys=POINTER(c_uint64),
    weights=POINTER(c_float),
    state=POINTER(c_float),
)
CheckpointInfo = _struct(
    "psd_checkpoint_info",
    id=c_char_p,
    name=c_char_p,
    step=c_uint64,
    time=c_int64,
    rows=c_uint64,
    bytes=c_uint64,
    tables=c_uint32,
    ranks=c_uint32,
    latest=c_bool,
    damaged=c_bool,
)
ForkChange = _struct("psd_fork_change", table=c_char_p, optimizer=Optimizer)
Stats = _struct(
    "psd_stats",
    size=c_size_t,
    **dict.fromkeys(_lines("psd_python_stats"), c_uint64),
    device_hit_rate=c_double,
    host_hit_rate=c_double,
)

_P = c_void_p
# The result, then the arguments.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "psd_last_error": (c_char_p,),
    "psd_version": (c_char_p,),
    "psd_open": (c_int, _P, _P),
    "psd_close": (c_int, _P),
    "psd_abandon": (None, _P),
    "psd_device": (c_char_p, _P),
    "psd_optimizer_defaults": (c_int, c_int, _P),
    "psd_state_width": (c_uint32, _P),
    "psd_table_open": (c_int, _P, _P, _P, _P),
    "psd_table_clone": (c_int, _P, _P, _P, c_bool),
    "psd_table_rename": (c_int, _P, _P, _P),
    "psd_table_drop": (c_int, _P, _P),
    "psd_table_describe": (c_int, _P, _P),
    "psd_table_set_optimizer": (c_int, _P, _P),
    "psd_table_pushes": (c_uint64, _P),
    "psd_table_set_pushes": (c_int, _P, c_uint64),
    "psd_table_limit_cache": (c_int, _P, c_uint64, c_uint64),
    "psd_table_list": (c_int, _P, _P, _P),
    "psd_table_stats": (c_int, _P, _P),
    "psd_table_summarize": (c_int, _P, _P, c_size_t, _P, _P),
    "psd_python_watch": (None,),
    "psd_python_prefetch": (c_int, _P, _P, _P, _P, _P),
    "psd_python_pull": (c_int, _P, c_uint64, _P, _P, c_size_t, _P),
    "psd_python_push": (c_int, _P, _P, _P, c_size_t, c_float, _P),
    "psd_python_router_plan": (c_int, _P, _P, _P, _P, _P, _P),
    "psd_python_router_pass": (c_int, _P, _P, _P, c_size_t, _P, c_size_t, c_bool, _P),
    "psd_route": (c_int, _P, _P, c_size_t, c_uint32, _P, _P),
    "psd_router_open": (c_int, _P, _P),
    "psd_router_close": (None, _P),
    "psd_release": (c_int, _P, c_uint64),
    "psd_step": (c_int, _P, c_uint64, _P, c_size_t),
    "psd_finish_pass": (c_int, _P),
    "psd_dense_open": (c_int, _P, _P, _P, _P),
    "psd_dense_pull": (c_int, _P, _P, _P),
    "psd_dense_push": (c_int, _P, _P, _P, _P),
    "psd_last_step": (c_int, _P, _P, _P, _P),
    "psd_flush": (c_int, _P),
    "psd_get": (c_int, _P, _P, c_size_t, _P, _P, _P),
    "psd_set": (c_int, _P, _P, c_size_t, _P, _P),
    "psd_scan_open": (c_int, _P, _P),
    "psd_scan_next": (c_int, _P, _P),
    "psd_scan_close": (None, _P),
    "psd_digest": (c_int, _P, _P, _P),
    "psd_checkpoint": (c_int, _P, _P),
    "psd_checkpoint_begin": (c_int, _P, _P),
    "psd_checkpoint_wait": (c_int, _P),
    "psd_checkpoint_list": (c_int, _P, _P, _P),
    "psd_checkpoint_restore": (c_int, _P, _P),
    "psd_checkpoint_fork": (c_int, _P, _P, _P, _P, c_size_t),
    "psd_checkpoint_drop": (c_int, _P, _P),
}
for _name, (_result, *_arguments) in FUNCTIONS.items():
    getattr(lib, _name).restype = _result
    getattr(lib, _name).argtypes = _arguments

INTERRUPTED = ctypes.cast(lib.psd_python_interrupted, c_void_p)
_main_thread_state = c_int.in_dll(lib, "psd_python_state")
_next_watch = 0.0
_MAIN_THREAD = main_thread().ident


class Error(RuntimeError):
    """A failure, with the library's message. `code` is its name in psd.h, such as "EBUSY"."""

    def __init__(self, message: str, code: str = "EINVAL") -> None:
        super().__init__(message)
        self.code = code


class InvalidError(Error, ValueError):
    """An argument, or the order of calls, is wrong."""


class NotFoundError(Error, LookupError):
    """There is no such job, table or checkpoint."""


def error(message: str, code: str) -> Error:
    return {"EINVAL": InvalidError, "ENOTFOUND": NotFoundError}.get(code, Error)(message, code)


def _watch_sigint() -> None:
    """signal.signal() displaces the shim's handler. Looking costs system calls, so it is rare."""
    global _next_watch
    _next_watch = monotonic() + 0.02
    # A handler of the program's own means that it wants to finish what it is doing.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        lib.psd_python_watch()


class Gate:
    """Lets calls into the library until it is shut."""

    __slots__ = ("_threads", "is_open")

    def __init__(self, is_open: bool = True) -> None:
        self.is_open = is_open
        self._threads: list[int] = []  # of each call in progress

    def call(self, function: Any, *arguments: Any) -> Any:
        """Calls so that Ctrl-C ends the library's waits, and raises the library's error."""
        thread = get_ident()
        self._threads.append(thread)
        try:
            if not self.is_open:
                raise InvalidError("the client is closed")
            if thread == _MAIN_THREAD:
                if monotonic() > _next_watch:
                    _watch_sigint()
                _main_thread_state.value = 1
            result = function(*arguments)
        finally:
            if thread == _MAIN_THREAD:
                _main_thread_state.value = 0
            self._threads.remove(thread)
        if result and result < 0:
            if result == PYTHON_ENOMEM:
                raise MemoryError
            raise error(lib.psd_last_error().decode(errors="replace"), ERRORS[result])
        return result

    def shut(self) -> None:
        """Returns once other threads' calls have ended."""
        self.is_open = False
        while set(self._threads) - {get_ident()}:
            sleep(0.001)


def text(what: str, value: str | os.PathLike[str] | None) -> bytes | None:
    if value is None:
        return None
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise InvalidError(f"{what} contains a NUL character")
    return encoded


def unsigned(what: str, value: int, bits: int = 64) -> int:
    """Checks a number that ctypes would wrap around."""
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise InvalidError(f"{what} is {number}, and must be from 0 to 2^{bits} - 1")
    return number


def choice(what: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise InvalidError(f"{what} is {value!r}, and must be one of {', '.join(choices)}")
    return choices.index(value)
