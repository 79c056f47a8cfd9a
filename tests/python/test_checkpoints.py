"""save, load and state dicts."""

import io
import os
import signal
import sys

import pytest
import torch
from support import (
    Model,
    bags,
    exit_codes,
    fingerprint,
    initial,
    open_client,
    resume,
    start_ranks,
    state_of,
    train,
)

import psd.torch


def start(device, optimizer=psd.torch.Adam, **options):
    model = Model(device, **options)
    return model, optimizer(model, lr=0.05)


def trained(device, *saves):
    """Saves after each of these steps, and returns the fingerprints there."""
    model, optimizer = start(device)
    prints = {}
    for step in range(max(saves) + 1):
        if step in saves:
            psd.torch.save(state_of(model, optimizer, step=step))
            prints[step] = fingerprint(model)
        train(model, optimizer, [step])
    return prints


def doomed(folder, device, ending):
    with open_client(folder, device, checkpoint_interval=0.001):
        model, optimizer = start(device, _weight=initial())
        train(model, optimizer, range(10))
        psd.torch.save(state_of(model, optimizer, step=10))
        train(model, optimizer, range(10, 15))
        if ending:
            os.kill(os.getpid(), ending)
        raise OSError("the loader broke")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, None])
def test_resuming_is_exact(connect, folder, device, ending):
    processes = start_ranks(doomed, 1, folder, device, ending, backend=None)
    assert exit_codes(processes) == [-ending if ending else 1]
    connect()
    model, optimizer = start(device, _weight=initial())
    train(model, optimizer, range(resume(model, optimizer)["step"], 20))
    resumed = fingerprint(model)

    connect(job="uninterrupted")
    model, optimizer = start(device, _weight=initial())
    train(model, optimizer, range(20))
    assert resumed == fingerprint(model)


def test_a_running_job_goes_back_to_any_save(client, device):
    prints = trained(device, 0, 3, 6)
    model, optimizer = start(device)
    for step in 3, 0:
        resume(model, optimizer, f"step-{step}")
        assert fingerprint(model) == prints[step]
        train(model, optimizer, range(step, 6))
        assert fingerprint(model) == prints[6]


def test_a_job_with_frozen_rows_goes_back_too(client, device):
    model, optimizer = start(device, _freeze=True)
    psd.torch.save(state_of(model, optimizer))
    before = fingerprint(model)
    train(model, optimizer, [0])
    resume(model, optimizer)
    assert (fingerprint(model), client.last_step) == (before, 0)


def test_keep_drops_only_old_numbered_saves_and_names_can_be_reused(client, device):
    model, optimizer = start(device)
    for step in range(1, 5):
        train(model, optimizer, [step])
        if step < 3:
            psd.torch.save({"step": step}, "best")
        assert psd.torch.save({"step": step}, keep=2) == f"step-{step}"
    assert [c.name for c in client.checkpoints() if c.name] == ["best", "step-3", "step-4"]
    assert psd.torch.latest() == "step-4"
    assert psd.torch.load("best") == {"step": 2}


def test_a_missing_checkpoint_is_an_error_and_changes_nothing(client, device):
    model, optimizer = start(device)
    train(model, optimizer, [0])
    before = fingerprint(model)
    assert psd.torch.latest() is None
    for options in {}, {"name": "absent"}, {"job": "absent"}:
        with pytest.raises(psd.NotFoundError):
            psd.torch.load(**options)
    assert fingerprint(model) == before


def test_fresh_dense_weights_never_meet_trained_rows_unnoticed(connect, device):
    with connect():
        trained(device, 2)
    with connect():
        model, optimizer = start(device)
        before = fingerprint(model)
        for call in lambda: train(model, optimizer, [0]), lambda: psd.torch.save({}):
            with pytest.raises(psd.Error, match="stands at step 3"):
                call()
        assert fingerprint(model) == before
    client = connect(warm_start=True)
    train(*start(device), [0])
    assert client.last_step == 4


def test_a_plain_state_dict_does_not_load_as_if_it_held_the_rows(connect, client, device):
    model, optimizer = start(device)
    train(model, optimizer, [0])
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    assert client.checkpoints() == []
    state = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(state)  # the rows are still the same
    train(model, optimizer, [1])
    connect(job="other")
    for target in model, Model(device):
        with pytest.raises(RuntimeError, match="holds no rows"):
            target.load_state_dict(state, strict=False)


def test_save_refuses_dense_state_of_another_moment(client, device, monkeypatch):
    model, optimizer = start(device)
    early = state_of(model, optimizer)
    train(model, optimizer, [0])
    with pytest.raises(psd.InvalidError, match="rows have changed since"):
        psd.torch.save(early)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys.modules[torch.optim.Adam.__module__], "adam", interrupt)
        train(model, optimizer, [1])  # after the rows' update, and before the dense one
    with pytest.raises(psd.InvalidError, match="half done"):
        psd.torch.save(state_of(model, optimizer))
    assert client.checkpoints() == []


def test_pretrained_tables_survive_a_load_or_say_that_they_did_not(connect, device):
    def pretrained(*names):
        modules = {n: psd.torch.Embedding.from_pretrained(initial(), name=n) for n in names}
        return torch.nn.ModuleDict(modules)

    with connect():
        psd.torch.save(pretrained("old").state_dict())
    connect()
    early, ids = pretrained("early")["early"], torch.arange(9)
    state = psd.torch.load()
    model = pretrained("old", "new")
    assert model.load_state_dict(state, strict=False).missing_keys == ["new.rows"]
    with pytest.raises(psd.InvalidError, match="lacks table"):
        early(ids)
    early.load_rows(initial())
    for module in early, *model.values():
        assert torch.equal(module(ids).cpu(), initial()[:9])


def test_evaluating_leaves_the_source_alone(connect, client, device):
    prints = trained(device, 2, 4)
    reader = connect(mode="read-only")
    model = Model(device)
    for name, step in ("step-2", 2), ("step-4", 4):
        model.load_state_dict(psd.torch.load(name)["model"])
        model(*bags(0)[:2]).sum().backward()
        assert fingerprint(model) == prints[step]
    with pytest.raises(psd.NotFoundError):
        psd.torch.Embedding(3, name="misspelt")(torch.tensor([1]))
    reader.close()
    assert client.last_step == 5


@pytest.mark.parametrize("optimizer", [psd.torch.Adam, psd.torch.RowwiseAdagrad])
def test_an_experiment_leaves_the_source_alone(connect, client, device, optimizer):
    prints = trained(device, 2, 4)
    source = client.table("bag").digest(), client.checkpoints()
    connect(job="experiment")
    model, ours = start(device, optimizer)
    state = psd.torch.load("step-2", job="default")
    model.load_state_dict(state["model"])
    if optimizer is psd.torch.Adam:
        ours.load_state_dict(state["optimizer"])
    train(model, ours, [2, 3])
    assert (fingerprint(model) == prints[4]) == (optimizer is psd.torch.Adam)
    assert (client.table("bag").digest(), client.checkpoints()) == source
    with pytest.raises(psd.Error, match="checkpoints of its own"):
        psd.torch.load(job="default")
