"""A dense parameter: a flat array of floats, stored in chunks as a table's rows."""

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psd import _abi
from psd._abi import InvalidError, lib
from psd._spec import TableSpec
from psd._table import Table

if TYPE_CHECKING:
    from psd._client import Client


class Dense(Table):
    """From Client.dense. pull and push are for a CPU client; psd.torch has them for any."""

    def __init__(
        self, client: "Client", name: str, initial: ArrayLike, optimizer: Any, send_every: int
    ) -> None:
        super().__init__(client, name)
        self._initial: NDArray[np.float32] | None = np.asarray(initial, np.float32, order="C")
        self.shape = self._initial.shape
        self._c_spec = _abi.DenseSpec(
            size=ctypes.sizeof(_abi.DenseSpec),
            count=self._initial.size,
            optimizer=optimizer,
            send_every=_abi.unsigned("send_every", send_every, 32),
        )

    def _open(self, spec: TableSpec | None) -> int | None:
        if spec:
            raise InvalidError(f'"{self.name}" is open as a dense array')
        handle = ctypes.c_void_p()
        name = _abi.text("the array's name", self.name)
        self._c_spec.initial = None if self._initial is None else self._initial.ctypes.data
        self.client._call(
            lib.psd_dense_open, name, ctypes.byref(self._c_spec), ctypes.byref(handle)
        )
        self._handle, self._initial = handle.value, None
        return self._handle

    def _pull_to(self, address: int, stream: int) -> None:
        self._call(lib.psd_dense_pull, address, stream)

    def _push_from(self, address: int, scale: float, stream: int) -> None:
        options = _abi.PushOptions(size=ctypes.sizeof(_abi.PushOptions), scale=scale)
        self.client._note_change(self.name)
        self._call(lib.psd_dense_push, address, ctypes.byref(options), stream)

    def _check_host(self) -> None:
        if self.client.device != "cpu":
            raise InvalidError('NumPy arrays need a client with device="cpu"')

    def pull(self) -> NDArray[np.float32]:
        self._check_host()
        values = np.empty(self.shape, np.float32)
        self._pull_to(values.ctypes.data, 0)
        return values

    def push(self, gradient: ArrayLike) -> None:
        self._check_host()
        array = np.asarray(gradient, np.float32, order="C")
        if array.shape != self.shape:
            raise InvalidError(f"the gradient has shape {array.shape}, not {self.shape}")
        self._push_from(array.ctypes.data, 1, 0)
