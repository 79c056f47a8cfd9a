"""Look-ahead: starts the lookups of the coming batches while the model works on this one."""

import copy
import dataclasses
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

import torch

from psd import Client, InvalidError
from psd.torch._module import Announced, Module
from psd.torch._session import session_of

T = TypeVar("T")


def _move(value: Any, device: torch.device) -> Any:
    if callable(getattr(value, "to", None)):
        return value.to(device, non_blocking=device.index is not None)  # only towards a GPU
    if isinstance(value, list | tuple):
        items = [_move(item, device) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: _move(item, device) for key, item in value.items()})
        return moved
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{n: _move(getattr(value, n), device) for n in names})
    return value


class prefetch(Generic[T]):
    """Yields the loader's batches on the client's device, with `depth` more already looked up.

    `calls(batch)` says what the model will call with that batch, as {module: input} or
    {module: (input, offsets)}, or as a list of such pairs. A call with those same tensors, or equal
    views of them, finds its rows waiting; any other call gives the same result, but waits for them.
    """

    def __init__(
        self,
        loader: Iterable[T],
        calls: Callable[[T], Mapping[Any, Any] | Iterable[tuple[Any, Any]]],
        depth: int = 2,
        *,
        client: Client | None = None,
    ) -> None:
        if depth < 0:
            raise InvalidError(f"depth is {depth}, and must not be negative")
        self._loader, self._calls, self._depth = loader, calls, depth
        self._session = session_of(client)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def _announce(self, batch: T) -> tuple[T, list[tuple[Module, Announced]]]:
        batch = _move(batch, self._session.device)
        calls = self._calls(batch)
        started = []
        for module, inputs in calls.items() if hasattr(calls, "items") else calls:
            if not isinstance(module, Module):
                raise TypeError(f"prefetch needs psd's own modules, not {type(module).__name__}")
            inputs = inputs if type(inputs) in (tuple, list) else (inputs,)
            started.append((module, module._announce(*inputs)))
        return batch, started

    def __iter__(self) -> Iterator[T]:
        batches = iter(self._loader)
        queue: deque[tuple[T, list[tuple[Module, Announced]]]] = deque()
        end: Exception | None = None  # raised where it would have been without look-ahead
        misses = 0  # batches in a row that used none of their lookups
        while True:
            while end is None and len(queue) <= self._depth:
                try:
                    queue.append(self._announce(next(batches)))
                except Exception as error:
                    end = error
            if not queue:
                break
            if self._session.exchange:
                # The newest batch's counts are left on their way, so the device never runs dry.
                for _, started in itertools.islice(queue, max(2, self._depth)):
                    for _, each in started:
                        each.lookup.send_keys()
            batch, started = queue.popleft()
            unused = 0
            try:
                for module, each in started:
                    if not each.bags.unchanged():
                        raise InvalidError(
                            "a batch changed in place while it waited: with look-ahead, the loader "
                            "must yield new tensors and not refill old ones"
                        )
                    module._announced.append(each)
                yield batch
            finally:
                for module, each in started:
                    if each in module._announced:
                        module._announced.remove(each)
                        unused += 1
            misses = misses + 1 if unused == len(started) > 0 else 0
            if misses == 8:
                warnings.warn(
                    "the model does not use the look-ahead: call the modules with the very tensors "
                    "that `calls` names, not with ones computed again",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if end and not isinstance(end, StopIteration):
            raise end
