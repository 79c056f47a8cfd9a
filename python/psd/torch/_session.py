"""What the modules, optimizers and checkpoints of one client share."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from psd import Client, Error, InvalidError
from psd.torch._exchange import STATS, Exchange, barrier
from psd.torch._stamps import Stamps

if TYPE_CHECKING:
    from psd.torch._rows import Rows

T = TypeVar("T")

_default: list[Client] = []


def connect(
    servers: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Client:
    """Opens a psd.Client, and makes it the one that modules use unless they are given another.

    If torch.distributed has several ranks, or `group` is given, a writer owns its rank's slice of
    the keys, and lookups, steps, saves and loads are collective. In the modes that share the keys,
    nothing is, and only a synchronous client has a rank.
    """
    local_rank = int(os.environ.get("LOCAL_RANK", -1))
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        index = local_rank % torch.cuda.device_count() if local_rank > 0 else None
        device = torch.device("cuda", torch.cuda.current_device() or index or 0)

    if options.get("mode") in ("read-only", "shared", "direct") or (
        options.get("mode") == "synchronous" and "ranks" in options
    ):
        group = None
    elif group is None and dist.is_initialized():
        group = dist.group.WORLD if dist.get_world_size() > 1 else None
    elif group is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InvalidError("call torch.distributed.init_process_group before psd.torch.connect")
    ranks: dict[str, Any] = {"rank": group.rank(), "ranks": group.size()} if group else {}
    options.setdefault("local_ranks", int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    if group:
        # A rank that is still closing a local server waits for all its clients, new ones too.
        barrier(group, device)
    name = "cpu" if device.type == "cpu" else str(device)
    client = Client(servers, device=name, **ranks, **options)
    client._torch = Session(client, None if client.shares else group)
    _default[:] = [client]
    return client


def session_of(client: Client | None) -> "Session":
    if client is None:
        if not _default:
            raise InvalidError("there is no client: call psd.torch.connect first, or pass client=")
        client = _default[0]
    if client._torch is None:
        if client.ranks > 1 and not client.shares:
            raise InvalidError("open the client of one rank of several with psd.torch.connect")
        client._torch = Session(client, None)
    session: Session = client._torch
    return session


def exchange_stats(*, client: Client | None = None) -> dict[str, int]:
    """This rank's all-to-alls so far, the bytes that it gave them, those for other ranks, and its
    waits for a GPU."""
    exchange = session_of(client).exchange
    return dict(exchange.stats) if exchange else dict.fromkeys(STATS, 0)


class Session:
    def __init__(self, client: Client, group: dist.ProcessGroup | None) -> None:
        self.client = client
        self.device = torch.device(client.device)
        self.call = client._gate.call
        self.stream: Callable[[], int] = int  # the current one; the CPU's is 0
        if self.device.type == "cuda":  # Triton's way to it, which makes no Stream object
            self.stream = partial(torch._C._cuda_getCurrentRawStream, self.device.index)
        self.exchange = Exchange(client, group) if group else None
        self.rows: dict[str, Rows] = {}
        self.unnamed = 0  # modules that were given no name
        self.lookups = 0
        self.stamps = Stamps(client)
        self.mid_step = False  # some of a step's updates may have been made, and not all

    def take_over(self, tensor: torch.Tensor, stream: int) -> None:
        """Makes a tensor from another stream safe to use, and to free, on the current one."""
        cuda, device = torch.cuda, self.device
        other = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        cuda.current_stream(device).wait_stream(other)
        tensor.record_stream(cuda.current_stream(device))

    def current_step(self) -> int:
        """The job's last step, if the program's dense state can be taken to belong to it."""
        client = self.client
        if client._step is None:
            step = client.last_step
            joins = client._options["mode"] in ("shared", "direct") or client._after_steps
            if step and not joins and not client._options["warm_start"]:
                raise Error(
                    f'job "{client.job}" stands at step {step}, but this program has loaded no '
                    "dense state: resume with psd.torch.load(), name another job, or connect with "
                    "warm_start=True to train on from these rows",
                    "EMISMATCH",
                )
            client._step = step
        return client._step

    def end_step(self) -> None:
        step = self.current_step() + 1
        try:
            self.client._declare(step, b"")
        except Error as error:
            if error.code != "ENONFINITE":
                raise
            # An exception would stop one rank alone, and the rows are unharmed.
            warnings.warn(str(error), RuntimeWarning, stacklevel=4)
        finally:
            self.mid_step &= self.client._step != step

    def on_first_rank(self, action: Callable[[], T]) -> T:
        return self.exchange.on_first_rank(action) if self.exchange else action()

    def alone(self, action: Callable[[Client], None], *, keep_changes: bool) -> None:
        """Runs `action` once, on a client that is the job's only rank."""
        if not self.exchange:
            action(self.client)
            return

        def run() -> None:
            with self.other_client() as client:
                action(client)

        self.disconnected(run, keep_changes=keep_changes)

    def other_client(self, **options: Any) -> Client:
        alone = {"rank": 0, "ranks": 1, "device": "cpu"}
        return Client(**{**self.client._options, **alone, **options})

    def disconnected(self, action: Callable[[], None], *, keep_changes: bool) -> None:
        """Runs `action` once, while every rank's client is closed."""
        if self.exchange:
            self.exchange.barrier()  # one of the ranks may be running the server
            self.exchange.routers = {}
        (self.client.close if keep_changes else self.client.abandon)()
        try:
            self.on_first_rank(action)
        finally:
            self.client._connect()
