"""psd: embedding tables far larger than GPU memory. For PyTorch, import psd.torch."""

from psd._abi import Error, InvalidError, NotFoundError
from psd._abi import lib as _lib
from psd._client import Checkpoint, Client, TableInfo
from psd._dense import Dense
from psd._spec import Init, TableSpec, constant, normal, uniform
from psd._table import Rows, Table

__version__: str = _lib.psd_version().decode()

__all__ = [
    "Checkpoint",
    "Client",
    "Dense",
    "Error",
    "Init",
    "InvalidError",
    "NotFoundError",
    "Rows",
    "Table",
    "TableInfo",
    "TableSpec",
    "constant",
    "normal",
    "uniform",
]
