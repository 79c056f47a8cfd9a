"""Dense state inside a psd checkpoint, so that one commit covers it and the rows."""

import contextlib
import io
import re
import struct
import uuid
from collections.abc import Mapping
from typing import Any

import torch

from psd import Checkpoint, Client, Error, InvalidError, NotFoundError
from psd.torch._session import Session, session_of

# A rank's state: this header, then torch.save of a dict of "shared", "own" and "versions".
_HEADER = struct.Struct("<8sI")
_MAGIC, _FORMAT = b"psdtorch", 1
_NUMBERED = re.compile(r"step-\d+")
_SPARE = re.compile(r"replacing-[0-9a-f]{32}")


def save(
    state: Mapping[str, Any],
    name: str | None = None,
    *,
    keep: int | None = None,
    per_rank: Mapping[str, Any] | None = None,
    client: Client | None = None,
) -> str:
    """Saves the rows and `state` as one checkpoint, and returns its name once it is durable.

    The name is step-N unless given, and `keep` drops all but that many of those. The first rank's
    `state` is saved for all; `per_rank` has the entries that differ between ranks. Collective.
    """
    session = session_of(client)
    client = session.client
    if keep is not None and keep < 1:
        raise InvalidError(f"keep is {keep}, and must be at least 1")
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict, not {type(state).__name__}")
    if session.mid_step:
        raise InvalidError(
            "an optimizer step is half done, so the rows and the dense state do not belong "
            "together: on a signal, set a flag and save between steps"
        )
    step = session.current_step()
    name = f"step-{step}" if name is None else name

    def prepare() -> str | None:
        if session.stamps.any_outdated(state):
            raise InvalidError("the rows have changed since this state_dict() was taken")
        names = {each.name for each in client.checkpoints()}
        return f"replacing-{uuid.uuid4().hex}" if name in names else None

    def prune() -> None:
        names = [each.name for each in client.checkpoints() if each.name]
        numbered = [each for each in names if _NUMBERED.fullmatch(each)]
        spares = [each for each in names if _SPARE.fullmatch(each)]
        for old in spares + (numbered[:-keep] if keep else []):
            client.drop_checkpoint(old)

    spare = session.on_first_rank(prepare)
    shared = state if client.rank == 0 or client.shares else None
    versions = session.stamps.versions()
    content = io.BytesIO()
    content.write(_HEADER.pack(_MAGIC, _FORMAT))
    torch.save({"shared": shared, "own": dict(per_rank or {}), "versions": versions}, content)
    client.step(step, content.getvalue())
    content.close()
    if spare:  # the old holder of the name goes only once its replacement is durable
        client.checkpoint(spare)
        session.on_first_rank(lambda: client.drop_checkpoint(name))
    client.checkpoint(name)
    session.on_first_rank(prune)
    return name


def _find(client: Client, name: str | None) -> Checkpoint:
    checkpoints = client.checkpoints()
    for each in reversed(checkpoints):
        if name in (each.name, each.id) if name is not None else each.name:
            return each
    names = ", ".join(each.name for each in checkpoints if each.name) or "none"
    wanted = "saved checkpoint" if name is None else f'checkpoint "{name}" (it has: {names})'
    raise NotFoundError(f'job "{client.job}" has no {wanted}', "ENOTFOUND")


def latest(*, client: Client | None = None) -> str | None:
    """The name of the job's newest named checkpoint, which load() takes by default, or None."""
    with contextlib.suppress(NotFoundError):
        return _find(session_of(client).client, None).name
    return None


def _decode(data: bytes, checkpoint: str, options: dict[str, Any]) -> Any:
    if not data.startswith(_MAGIC):
        raise Error(
            f'checkpoint "{checkpoint}" has rows but no state from psd.torch.save', "EMISMATCH"
        )
    if (found := _HEADER.unpack_from(data)[1]) != _FORMAT:
        raise Error(
            f'checkpoint "{checkpoint}" has state of format {found}, not {_FORMAT}', "EMISMATCH"
        )
    content = io.BytesIO(data)
    content.seek(_HEADER.size)
    return torch.load(content, **options)


def _fork(session: Session, job: str, name: str | None) -> None:
    client = session.client
    if session.on_first_rank(client.checkpoints):
        raise Error(
            f'job "{client.job}" has checkpoints of its own, so it cannot start from job "{job}": '
            "resume it with load(), or name a new job",
            "EEXIST",
        )

    def reader(checkpoint: str | None = None) -> Client:
        writing = {"warm_start": False, "checkpoint_interval": None, "staleness": 0}
        return session.other_client(job=job, mode="read-only", checkpoint=checkpoint, **writing)

    def find() -> str:
        with reader(name) as source:
            return _find(source, name).id

    def fork() -> None:
        with reader(checkpoint) as source:
            changes = {}
            for table in source.tables():
                rows = session.rows.get(table.name)
                if rows and rows.spec(table.spec).optimizer != table.spec.optimizer:
                    changes[table.name] = rows.spec(table.spec)
            source.fork(client.job, checkpoint, optimizers=changes)

    checkpoint = session.on_first_rank(find)
    session.disconnected(fork, keep_changes=False)


def load(
    name: str | None = None,
    *,
    job: str | None = None,
    client: Client | None = None,
    map_location: Any = "cpu",
    weights_only: bool = True,
) -> dict[str, Any]:
    """Brings the rows to a checkpoint, by default latest(), and returns what was saved with it.

    A writer takes its job back there. A read-only client only reads it, and naming another `job`
    starts the client's own as a fork of it: neither changes the source. Collective.
    """
    session = session_of(client)
    client = session.client
    if job not in (None, client.job):
        if client.read_only:
            raise InvalidError(f'to read job "{job}", pass job= to psd.torch.connect')
        _fork(session, job or "", name)
        label = name or job
    elif client.read_only:
        label = name or client._options["checkpoint"]
        chosen = _find(client, label)
        label = chosen.name or chosen.id
        client._options.update(checkpoint=chosen.id, live=False, max_age=None)
        session.disconnected(lambda: None, keep_changes=False)
    else:
        chosen = session.on_first_rank(lambda: _find(client, name))
        label = chosen.name or chosen.id
        stepped = client._step not in (None, chosen.step)  # frozen rows do not change
        changed = torch.tensor(int(client._changes or stepped), device=session.device)
        if (
            not chosen.latest
            or (session.exchange.gather(changed) if session.exchange else changed).any()
        ):
            session.alone(lambda only: only.restore(chosen.id), keep_changes=False)
    client._note_change(None)
    client._step, session.mid_step = None, False
    tables = {table.name for table in client.tables()}
    for rows in session.rows.values():
        rows.clear()
        rows.lost = rows.imported and rows.name not in tables

    options = {"map_location": map_location, "weights_only": weights_only}
    data = client.last_state
    first = _decode(session.on_first_rank(lambda: data), str(label), options)
    own = _decode(data, str(label), options) if client.rank else first
    session.stamps.adopt(first["versions"], own["versions"])
    client._step = client.last_step
    client._pull_dense()
    state: dict[str, Any] = first["shared"]
    state.update(own["own"])
    return state
