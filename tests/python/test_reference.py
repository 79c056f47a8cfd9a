"""Modules and optimizers against torch.nn and torch.optim, from the same rows."""

import pytest
import torch
from support import IDS, OPTIMIZERS, WIDTH, Pair, bags, close, initial, loss_of, train, weights
from torch import nn

import psd.torch

pytestmark = pytest.mark.usefixtures("client")


def on(module, device, *tensors):
    target = device if isinstance(module, psd.torch.Embedding | psd.torch.EmbeddingBag) else "cpu"
    return [None if tensor is None else tensor.to(target) for tensor in tensors]


@pytest.mark.parametrize("mode", ["unpooled", "sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_200_steps_match_torch(device, kind, mode):
    if mode == "unpooled":
        pair = Pair(kind, "Embedding")
    else:
        pair = Pair(kind, mode=mode.replace("weighted", "sum"), sparse=mode != "max")
    pair.ours.table.limit_cache(device_rows=64, host_rows=96)
    count = {"unpooled": 1, "weighted": 3}.get(mode, 2)
    for seed in range(200):
        inputs, outputs = bags(seed)[:count], []
        for module, optimizer in pair:
            optimizer.zero_grad()
            outputs.append(module(*on(module, device, *inputs)))
            loss_of(outputs[-1], seed).backward()
            if mode == "max" and module is pair.theirs:  # torch has no sparse gradient for it
                ids, dense = inputs[0].unique(), module.weight.grad
                module.weight.grad = torch.sparse_coo_tensor(ids[None], dense[ids], dense.shape)
            optimizer.step()
        close(*outputs)
    pair.check()
    assert pair.ours.table.stats()["host_to_server_rows"] > 0


def forms():
    ids, offsets, sample_weights = bags(1)
    closed = torch.cat([offsets, torch.tensor([len(ids)])])
    grid = torch.arange(24).view(4, 6) % 7
    none = ids[:0]
    for mode in "sum", "mean", "max":
        options = {"mode": mode, "sparse": False}
        yield f"{mode}-2d", options, (grid,)
        yield f"{mode}-transposed", options, (grid.T,)
        yield f"{mode}-int32", options, (ids.int(), offsets.int())
        yield f"{mode}-closed", {**options, "include_last_offset": True}, (ids, closed)
        yield f"{mode}-padded", {**options, "padding_idx": 0}, (ids % 3, offsets)
        yield f"{mode}-padded-2d", {**options, "padding_idx": 3 - IDS}, (grid.int(),)
        yield f"{mode}-empty-bags", options, (none, torch.zeros(3, dtype=torch.long))
        yield f"{mode}-no-bags", options, (none, none)
    yield "weighted-2d", {}, (grid, None, grid / 7)
    yield "weighted-padded", {"padding_idx": 1}, (ids % 3, offsets, sample_weights)
    yield "unpooled-3d", {"kind": "Embedding", "padding_idx": 2}, (grid.view(2, 3, 4).int(),)
    yield "unpooled-scalar", {"kind": "Embedding"}, (torch.tensor(5),)
    yield "unpooled-strided", {"kind": "Embedding"}, (grid[:, 1],)
    yield "unpooled-empty", {"kind": "Embedding"}, (grid[:0],)


def test_every_form_of_input_matches_torch(device):
    for name, options, inputs in forms():
        pair, outputs = Pair("sgd", **options), []
        for module, optimizer in pair:
            outputs.append(module(*on(module, device, *inputs)))
            loss_of(outputs[-1], 0).backward()
            optimizer.step()
        torch.testing.assert_close(outputs[0].cpu(), outputs[1], msg=name)
        torch.testing.assert_close(weights(pair.ours), pair.theirs.weight, msg=name)


@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_get_their_gradient(device, frozen):
    pair, gradients = Pair(padding_idx=1), []
    for module, optimizer in pair:
        module.requires_grad_(not frozen)
        ids, offsets, sample_weights = on(module, device, *bags(3))
        loss_of(module(ids, offsets, sample_weights.requires_grad_()), 0).backward()
        optimizer.step()
        gradients.append(sample_weights.grad)
    close(*gradients)
    close(weights(pair.ours), pair.theirs.weight.detach())


def used_twice(module, optimizer, seed):
    (module(*bags(seed)[:2]) * module(*bags(seed + 99)[:2])).tanh().sum().backward()


def accumulated(module, optimizer, seed):
    for part in range(3):
        loss_of(module(*bags(seed * 3 + part)[:2]), part).backward()


def backward_twice(module, optimizer, seed):
    output = module(*bags(seed)[:2])
    loss_of(output, 0).backward(retain_graph=True)
    loss_of(output, 1).backward()


def backward_after_a_step(module, optimizer, seed):
    output = module(*bags(seed)[:2])
    loss_of(output, 0).backward(retain_graph=True)
    optimizer.step()
    optimizer.zero_grad()
    output.sum().backward()


def sliced_gradient(module, optimizer, seed):
    output = module(*bags(seed)[:2])
    loss_of(torch.cat([torch.ones_like(output[:, :1]), output], 1), seed).backward()


def output_changed_in_place(module, optimizer, seed):
    loss_of(module(*bags(seed)[:2]).relu_(), seed).backward()


def recomputed(module, optimizer, seed):
    from torch.utils.checkpoint import checkpoint

    def part(*inputs):
        return module(*inputs).tanh()

    loss_of(checkpoint(part, *bags(seed)[:2], use_reentrant=False), seed).backward()


def discarded(module, optimizer, seed):
    loss_of(module(*bags(seed + 99)[:2]), seed).backward()
    [module, optimizer][seed % 2].zero_grad(set_to_none=seed % 4 < 2)
    loss_of(module(*bags(seed)[:2]), seed).backward()


@pytest.mark.parametrize(
    "backward",
    [
        used_twice,
        accumulated,
        backward_twice,
        backward_after_a_step,
        sliced_gradient,
        output_changed_in_place,
        recomputed,
        discarded,
    ],
)
def test_rows_change_at_the_step_as_in_torch(backward):
    pair = Pair("adam")
    for module, optimizer in pair:
        for seed in range(8):
            optimizer.zero_grad()
            backward(module, optimizer, seed)
            optimizer.step()
    pair.check()
    assert pair.ours.table.stats()["pinned_tickets"] == 0


def test_backward_alone_changes_nothing():
    pair = Pair()
    accumulated(pair.ours, None, 0)
    assert torch.equal(weights(pair.ours), initial())


@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_schedulers_work(kind):
    pair = Pair(kind)
    for module, optimizer in pair:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=21, cycle_momentum=kind == "adam"
        )
        for seed in range(20):
            train(module, optimizer, [seed])
            scheduler.step()
    pair.check()


def dense_models(device):
    """With Adagrad, a dense gradient for the rows gives what a sparse one does."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.EmbeddingBag.from_pretrained(initial(), False), nn.Linear(WIDTH, 2))
    ours = nn.Sequential(psd.torch.EmbeddingBag(WIDTH), nn.Linear(WIDTH, 2)).to(device)
    ours.load_state_dict(theirs.state_dict())
    settings = {"lr": 0.1, "initial_accumulator_value": 0.01}
    return [
        (ours, psd.torch.Adagrad(ours.parameters(), **settings)),
        (theirs, torch.optim.Adagrad(theirs.parameters(), **settings)),
    ]


def check_dense(models):
    (ours, _), (theirs, _) = models
    close(weights(ours[0]), theirs[0].weight.detach())
    close(ours[1].weight, theirs[1].weight)


def grid(seed):
    return torch.randint(IDS // 10, (16, 3), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("clip", [None, (0.05, 2), (0.01, "inf"), (0.3, 1), (0, 2), (1e9, 2)])
def test_grad_scaler_and_clipping_match_torch(device, clip):
    models, results = dense_models(device), []
    clippers = psd.torch.clip_grad_norm_, nn.utils.clip_grad_norm_
    for (model, optimizer), clipper in zip(models, clippers, strict=True):
        scaler = torch.amp.GradScaler(model[1].weight.device.type, growth_interval=3)
        seen = []
        for seed in range(12):
            model.zero_grad()
            for part in range(2):
                pooled = model[0](grid(2 * seed + part))
                if seed in (4, 9) and part == 0:  # an overflow that only the rows see
                    pooled.register_hook(lambda gradient: gradient * float("inf"))
                scaler.scale(loss_of(model[1](pooled), seed)).backward()
            if clip:
                scaler.unscale_(optimizer)
                norm = clipper(model.parameters(), *clip).item()
                seen.append(0 if seed in (4, 9) else norm)
            scaler.step(optimizer)
            scaler.update()
            seen.append(scaler.get_scale())
        results.append(torch.tensor(seen))
    close(*results)
    check_dense(models)
    assert models[0][0][0].table.pushes == 10


def test_a_torch_optimizer_may_have_the_whole_model_beside_ours(device):
    (ours, _), (theirs, _) = models = dense_models(device)
    settings = {"lr": 0.1, "initial_accumulator_value": 0.01}
    for model, optimizers in [
        (ours, [torch.optim.AdamW(ours.parameters()), psd.torch.Adagrad(ours[0], **settings)]),
        (
            theirs,
            [
                torch.optim.AdamW(theirs[1].parameters()),
                torch.optim.Adagrad(theirs[0].parameters(), **settings),
            ],
        ),
    ]:
        scaler = torch.amp.GradScaler(model[1].weight.device.type)
        for seed in range(5):
            scaler.scale(loss_of(model(grid(seed)), seed)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            for optimizer in optimizers:
                optimizer.zero_grad()
    check_dense(models)


def test_step_takes_a_closure_and_runs_hooks_once(device):
    models = dense_models(device)
    for model, optimizer in models:
        calls = []
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))

        def closure(model=model):
            loss_of(model(grid(0)), 0).backward()
            return 7

        assert (optimizer.step(closure), calls) == (7, [1])
    check_dense(models)


@pytest.mark.parametrize("kind", ["adagrad", "adam"])
def test_state_dicts_of_torch_bring_a_model_over(kind):
    pair = Pair(kind)
    train(pair.theirs, pair.their_optimizer, range(10))
    pair.ours.load_state_dict(pair.theirs.state_dict())
    pair.our_optimizer.load_state_dict(pair.their_optimizer.state_dict())
    close(pair.ours(*bags(0)[:2]), pair.theirs(*bags(0)[:2]))
    for module, optimizer in pair:
        train(module, optimizer, [10, 11])
    pair.check()


def test_rows_and_state_load_in_chunks(monkeypatch):
    monkeypatch.setattr("psd.torch._import.CHUNK_BYTES", 1000)
    pair = Pair("rowwise")
    train(pair.theirs, pair.their_optimizer, range(10))
    weight, total = pair.theirs.weight, pair.their_optimizer.state[pair.theirs.weight]["sum"]
    pair.ours.load_rows(weight[100:], 100, state=total[100:])
    ids = torch.randperm(100)
    pair.ours.load_rows(weight[ids].detach().numpy(), ids.numpy(), state=total[ids].numpy())
    for module, optimizer in pair:
        train(module, optimizer, [10])
    pair.check()
    with pytest.raises(psd.InvalidError, match="6 floats a row"):
        pair.ours.load_rows(weight, state=weight)
