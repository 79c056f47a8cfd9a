"""A state dict holds a stamp in place of a table's rows, to tell later if it meets the same rows.

A stamp's bytes: "psd" and a format of 1, a hash of the table (8), and a version of its rows, which
is the identity of a client (8) and that client's count of changes when it last changed them (8).
"""

import hashlib
import os
from collections.abc import Mapping

import torch
from torch import Tensor

from psd import Client

_MAGIC = b"psd\1"
_VERSION, _SIZE = 12, 28


def _bytes_of(value: object) -> bytes:
    is_stamp = isinstance(value, Tensor) and value.dtype is torch.uint8 and value.shape == (_SIZE,)
    return bytes(value.tolist()) if is_stamp else b""  # type: ignore[attr-defined]


class Stamps:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._identity = os.urandom(8)
        self._tables: dict[bytes, str] = {}  # by the start of their stamps
        self._loaded: list[Mapping[str, list[str]]] = []
        self._loaded_at = -1

    def holds_loaded(self, table: str) -> bool:
        return self._client._last_change(table) <= self._loaded_at

    def _versions(self, table: str) -> list[str]:
        """Those that mean the table's rows as they are now, in hex."""
        own = (self._identity + self._client._last_change(table).to_bytes(8, "little")).hex()
        loaded = self._loaded if self.holds_loaded(table) else []
        versions = [version for each in loaded for version in each.get(table, [])]
        return list(dict.fromkeys(versions)) or [own]

    def versions(self) -> dict[str, list[str]]:
        """What a checkpoint keeps, for adopt()."""
        tables = {*self._tables.values(), *(table for each in self._loaded for table in each)}
        return {table: self._versions(table) for table in tables}

    def adopt(self, *versions: Mapping[str, list[str]]) -> None:
        self._loaded, self._loaded_at = list(versions), self._client._changes

    def _start(self, table: str, parts: list[str]) -> bytes:
        start = (
            _MAGIC + hashlib.blake2b("\0".join([table, *parts]).encode(), digest_size=8).digest()
        )
        self._tables[start] = table
        return start

    def make(self, table: str, parts: list[str]) -> Tensor:
        data = self._start(table, parts) + bytes.fromhex(self._versions(table)[0])
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")

    def matches(self, stamp: object, table: str, parts: list[str]) -> bool:
        data = _bytes_of(stamp)
        same_table = data[:_VERSION] == self._start(table, parts)
        return same_table and data[_VERSION:].hex() in self._versions(table)

    def any_outdated(self, state: object) -> bool:
        """Whether there is, at any depth, a stamp of one of these tables with other rows."""
        if isinstance(state, Mapping | list | tuple):
            items = state.values() if isinstance(state, Mapping) else state
            return any(map(self.any_outdated, items))
        data = _bytes_of(state)
        table = self._tables.get(data[:_VERSION])
        return table is not None and data[_VERSION:].hex() not in self._versions(table)
