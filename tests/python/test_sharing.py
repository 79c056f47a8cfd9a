"""Trainers that share their rows and dense parameters, against one that has all their batches."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import WIDTH, bags, close, initial, loss_of, weights
from torch import nn

import psd.torch


class Model(nn.Module):
    def __init__(self, rows):
        super().__init__()
        torch.manual_seed(0)
        self.rows = rows
        self.top = nn.Sequential(nn.Linear(WIDTH, 200), nn.Tanh(), nn.Linear(200, 2))

    def loss(self, seed, device="cpu"):
        ids, offsets, _ = bags(seed)
        return loss_of(self.top(self.rows(ids.to(device), offsets.to(device))), seed)


def trainer(client, device, **options):
    model = Model(psd.torch.EmbeddingBag(WIDTH, name="rows", client=client)).to(device)
    optimizer = psd.torch.SGD(model, lr=0.1)
    psd.torch.DenseParameters(model, "sgd", {"rate": 0.1}, client=client, **options)
    return model, optimizer


def reference(steps):
    """Each step has the seeds of its batches, and what their sum is divided by."""
    model = Model(nn.EmbeddingBag.from_pretrained(initial(), False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seeds, divisor in steps:
        optimizer.zero_grad()
        (sum(map(model.loss, seeds)) / divisor).backward()
        optimizer.step()
    return model


def assert_same(model, wanted):
    close(weights(model.rows), wanted.rows.weight)
    for got, parameter in zip(model.top.parameters(), wanted.top.parameters(), strict=True):
        close(got, parameter)


@pytest.fixture
def imported(connect):
    with connect() as client:
        rows = psd.torch.EmbeddingBag(WIDTH, name="rows", client=client)
        rows.table.set(range(len(initial())), initial())


@pytest.mark.usefixtures("imported")
@pytest.mark.parametrize(("mode", "options"), [("direct", {}), ("shared", {"staleness": 1})])
def test_trainers_that_take_turns_match_one(connect, device, mode, options):
    clients = [connect(mode=mode, **options) for _ in range(2)]
    trainers = [trainer(clients[0], device), trainer(clients[1], device, send_every=1)]
    for seed in range(6):
        model, optimizer = trainers[seed % 2]
        clients[seed % 2].finish_pass()  # to see the other's last step
        model.loss(seed, device).backward()
        optimizer.step()
    assert_same(model, reference([([seed], 1) for seed in range(6)]))


@pytest.mark.usefixtures("imported")
def test_synchronous_ranks_match_the_joined_batch(connect, device):
    clients = [connect(mode="synchronous", rank=rank, ranks=2) for rank in range(2)]
    trainers = [trainer(client, device) for client in clients]

    def run(rank):
        model, optimizer = trainers[rank]
        for seed in range(rank, 5, 2):  # the second runs out first
            model.loss(seed, device).backward()
            optimizer.step()
        clients[rank].finish_pass()

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, range(2)))
    wanted = reference([([0, 1], 2), ([2, 3], 2), ([4], 2)])
    for client, (model, _) in zip(clients, trainers, strict=True):
        assert client.last_step == 3
        assert_same(model, wanted)


def test_numpy_arrays_and_live_readers(folder):
    def client(**options):
        return psd.Client(f"local:{folder}", device="cpu", **options)

    with client(mode="direct") as writer:
        array = writer.dense("w", np.ones((3, 700)), "sgd", {"rate": 0.5})
        live = {"mode": "read-only", "live": True}
        with client(**live, max_age=0.01) as eager, client(**live, max_age=math.inf) as lazy:
            views = [reader.dense("w", np.zeros((3, 700))) for reader in (eager, lazy)]
            assert all((view.pull() == 1).all() for view in views)
            array.push(np.full((3, 700), 4))
            time.sleep(0.011)
            assert (views[0].pull() == -1).all()
            assert (views[1].pull() == 1).all()
        wanted = {"weights": 2100, "max_value": 1, "mean_gradient": 2, "max_rate": 0.5}
        assert array.summary([1, -3]).items() >= wanted.items()
        with pytest.raises(psd.InvalidError, match="shape"):
            array.push(np.ones(3))


def test_what_would_undo_other_trainers_is_refused(connect):
    connect(mode="shared")
    with pytest.raises(psd.InvalidError, match="exclusive"):
        psd.torch.EmbeddingBag.from_pretrained(initial(), False)
    with pytest.raises(psd.InvalidError, match="adam"):
        psd.torch.Adam(psd.torch.EmbeddingBag(WIDTH))
