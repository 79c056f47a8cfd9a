"""Several ranks against torch on the joined batch, and against their own uninterrupted runs."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support import (
    IDS,
    WIDTH,
    Model,
    bags,
    close,
    exit_codes,
    fingerprint,
    initial,
    loss_of,
    open_client,
    resume,
    run_ranks,
    start_ranks,
    state_of,
    train,
)
from test_collection import FEATURES, Reference, configs, jagged
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import psd.torch

SETTINGS = {"lr": 0.1, "initial_accumulator_value": 0.01}


class Mixed(nn.Module):
    """Every kind of module, from psd or from torch."""

    def __init__(self, library):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3 * WIDTH + 23, 2)
        self.weigh = nn.Parameter(torch.ones(()))
        self.single = library.Embedding.from_pretrained(initial(1), False)
        self.mean = library.EmbeddingBag.from_pretrained(initial(2), False, padding_idx=0)
        self.weighted = library.EmbeddingBag.from_pretrained(initial(3), False, mode="sum")
        self.collection = Reference(configs(False))
        if library is psd.torch:
            state = self.collection.state_dict()
            self.collection = psd.torch.EmbeddingBagCollection(configs(False))
            self.collection.load_state_dict(state)

    def forward(self, batch):
        ids, offsets, weights = batch["bags"]
        if isinstance(self.collection, Reference):
            features = self.collection(batch["features"])
        else:
            features = self.collection(batch["jagged"]).values()
        parts = self.single(offsets), self.mean(ids, offsets), features
        return self.linear(
            torch.cat([*parts, self.weighted(ids, offsets, weights * self.weigh)], 1)
        )


def share(step, rank):
    size = 0 if step % 4 == rank else 8 + rank
    seed = 100 * step + 10 * rank
    features = {name: bags(seed + 1 + n, size)[:2] for n, name in enumerate(FEATURES)}
    return {"bags": bags(seed, size), "features": features, "jagged": jagged(features, "cpu")}


def poison(module, inputs, output):
    output.register_hook(lambda gradient: gradient / 0)


def matches_one_process(folder, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    with open_client(folder, device, group=dist.group.WORLD):
        ours, theirs = Mixed(psd.torch).to(device), Mixed(nn)
        optimizer = psd.torch.Adagrad(ours, **SETTINGS)
        reference = torch.optim.Adagrad(theirs.parameters(), **SETTINGS)
        model = DistributedDataParallel(ours)
        scaler = torch.amp.GradScaler(device)
        loader = psd.torch.prefetch(
            (share(step, rank) for step in range(12)),
            lambda batch: {ours.mean: batch["bags"][:2], ours.collection: batch["jagged"]},
        )
        for step, batch in enumerate(loader):
            optimizer.zero_grad()
            reference.zero_grad()
            overflow = step == 7
            poisoned = overflow and rank == 0
            with ours.single.register_forward_hook(poison) if poisoned else nullcontext():
                output = model(batch)
            close(output, theirs(share(step, rank)))
            scaler.scale(loss_of(output, rank)).backward()
            (sum(loss_of(theirs(share(step, r)), r) for r in range(ranks)) / ranks).backward()
            if step % 3 == 0:
                scaler.unscale_(optimizer)
                norm = psd.torch.clip_grad_norm_(model, 0.1)
                close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()
            if not overflow:
                reference.step()
        close(ours.linear.weight, theirs.linear.weight)
        close(ours.single.eval()(torch.arange(IDS)), theirs.single.weight)
        close(ours.mean(torch.arange(1, IDS)[:, None]), theirs.mean.weight[1:])
        assert (psd.torch.exchange_stats()["bytes_to_others"] > 0) == (ranks > 1)

        with pytest.raises(psd.InvalidError, match="offsets"):
            ours.mean(torch.arange(3), torch.tensor([0, 9 if rank == 0 else 1]))
        ours.single.load_rows(torch.full((50 * rank, WIDTH), 7.0), 1000 * (rank + 1))
        loaded = ours.single(torch.arange(1000, 4000))
        assert (loaded == 7).all(1).sum() == 50 * sum(range(ranks))


@pytest.mark.parametrize("ranks", [2, 3])
def test_gloo_ranks_match_one_process(folder, device, ranks):
    run_ranks(matches_one_process, ranks, folder, device)


def test_one_rank_through_the_exchange(folder, device):
    run_ranks(
        matches_one_process, 1, folder, device, backend="nccl" if device == "cuda" else "gloo"
    )


def routes_in_every_state(folder, device):
    rank = dist.get_rank()
    ids, offsets, _ = bags(rank, 300)
    with open_client(folder, device):
        ours = psd.torch.EmbeddingBag.from_pretrained(initial(), False, mode="sum")
        theirs = nn.EmbeddingBag.from_pretrained(initial(), False, mode="sum")
        optimizer = psd.torch.SGD(ours, lr=0.1)
        psd.torch.save({}, "start")

        held = [ours(ids, offsets) for _ in range(20)]
        for _ in range(2):
            loss_of(held[0], rank).backward(retain_graph=True)
        del held
        optimizer.step()
        for each in range(2):
            loss_of(theirs(*bags(each, 300)[:2]), each).backward()
        close(ours(torch.arange(IDS)[:, None]), theirs.weight - 0.1 * theirs.weight.grad)

        before_load = ours(ids, offsets)
        for batch in psd.torch.prefetch([(ids, offsets)] * 3, lambda batch: {ours: batch}):
            psd.torch.load("start")
            close(ours(*batch), theirs(ids, offsets))
        with pytest.raises(psd.InvalidError, match="between this lookup and its backward"):
            before_load.sum().backward()

        ours.eval()(ids, offsets).sum().backward()
        with pytest.raises(psd.InvalidError, match="eval"):
            optimizer.step()

        weighted = psd.torch.EmbeddingBagCollection({"a": 4, "b": 8}, is_weighted=True)
        for learnt in False, True:
            features = psd.torch.KeyedJaggedTensor(
                ["a", "b"],
                torch.arange(3),
                weights=torch.ones(3, requires_grad=learnt),
                offsets=torch.tensor([0, 9 if rank else 1, 3]),
            )
            with pytest.raises(psd.InvalidError, match="on every rank, offsets"):
                weighted(features)


def test_lookups_between_ranks_outlast_loads_repeats_and_bad_offsets(folder, device):
    run_ranks(routes_in_every_state, 2, folder, device)


def discards_a_gradient(folder, device):
    with open_client(folder, device):
        model = Model(device)
        optimizer = psd.torch.SGD(model)
        parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
        for seed in range(3):
            loss_of(parallel(*bags(seed)[:2]), seed).backward()
            model.zero_grad(set_to_none=False)
        loss_of(parallel(torch.tensor([[IDS]])), 0).backward()
        optimizer.step()
        assert IDS in model.bag.table
        assert model.bag.table.count() == 1


def test_zeroing_the_model_reaches_the_rows_when_ddp_owns_the_gradients(folder, device):
    run_ranks(discards_a_gradient, 1, folder, device)


def trains_to_20(folder, device, job, killed=None):
    rank = dist.get_rank()
    with open_client(folder, device, job=job, checkpoint_interval=0.001):
        model = Model(device)
        optimizer = psd.torch.Adam(model, lr=0.05)
        first = 0
        if psd.torch.latest():
            state = resume(model, optimizer)
            assert state["rank"] == (rank if state["ranks"] == dist.get_world_size() else 0)
            first = state["step"]
        parallel = DistributedDataParallel(model)
        for step in range(first + 1, 21):
            train(parallel, optimizer, [10 * step + rank])
            if step % 10 == 0:
                state = state_of(model, optimizer, step=step, ranks=dist.get_world_size())
                psd.torch.save(state, keep=1, per_rank={"rank": rank})
            if step == 15 and rank == killed:
                os.kill(os.getpid(), signal.SIGKILL)
        output = model.eval()(torch.arange(IDS)[:, None])
        if rank == 0:
            torch.save(output.detach().cpu(), folder / f"{job}.pt")


def finishes_one_job_and_not_another(folder, device):
    trains_to_20(folder, device, "whole")
    dist.barrier()
    trains_to_20(folder, device, "cut", killed=1)


def test_a_killed_rank_resumes_exactly_and_on_other_ranks(connect, folder, device):
    assert (
        exit_codes(start_ranks(finishes_one_job_and_not_another, 2, folder, device))[1]
        == -signal.SIGKILL
    )
    expected = torch.load(folder / "whole.pt")
    for ranks in 2, 3:
        run_ranks(trains_to_20, ranks, folder, device, "cut")
        assert torch.equal(torch.load(folder / "cut.pt"), expected)
    prints = []
    for job in "whole", "cut":
        with connect(job=job) as client:
            model = Model(device)
            model.load_state_dict(psd.torch.load()["model"])
            prints.append(fingerprint(model))
            assert [c.name for c in client.checkpoints() if c.name] == ["step-20"]
    assert prints[0] == prints[1]


def rewinds_and_forks(folder, device):
    ids = torch.arange(IDS)[:, None]
    with open_client(folder, device):
        model = Model(device)
        optimizer = psd.torch.Adam(model)
        parallel = DistributedDataParallel(model)
        train(parallel, optimizer, [dist.get_rank()])
        psd.torch.save(state_of(model, optimizer), "early")
        expected = model(ids)
        train(parallel, optimizer, [5])
        with pytest.raises(psd.NotFoundError):
            psd.torch.load("absent")
        resume(model, optimizer, "early")
        assert torch.equal(model(ids), expected)
        train(parallel, optimizer, [5])
    with open_client(folder, device, job="experiment"):
        model = Model(device)
        resume(model, psd.torch.Adam(model), job="default")
        assert torch.equal(model(ids), expected)


def test_ranks_rewind_and_fork_together(folder, device):
    run_ranks(rewinds_and_forks, 2, folder, device)
