"""The modules among the rest of PyTorch, and what they refuse."""

import copy
import dataclasses
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import WIDTH, Model, Pair, bags, close, fingerprint, loss_of, train
from torch import nn

import psd.torch
from psd.torch import Embedding, EmbeddingBag

pytestmark = pytest.mark.usefixtures("client")


def test_evaluation_sees_zeros_and_creates_no_rows():
    module = Embedding(WIDTH)
    optimizer = psd.torch.SGD(module)
    module(torch.tensor([1])).sum().backward()
    optimizer.step()
    digest, ids = module.table.digest(), torch.tensor([1, 2])
    assert module(ids).all()
    module.eval()
    with torch.inference_mode():
        assert module(ids.clone()).any(1).tolist() == [True, False]
    module(ids).sum().backward()
    with pytest.raises(psd.InvalidError, match=r"eval\(\) mode"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert module.table.digest() == digest


def test_every_int64_is_an_id():
    module = Embedding(1, init=psd.constant(0), padding_idx=2**64 - 2)
    optimizer = psd.torch.SGD(module, lr=1)
    ids = torch.tensor([0, 2**63 - 1, -(2**63), -1, -2])
    module(ids).backward(torch.arange(1.0, 6)[:, None].to(module.rows.device))
    optimizer.step()
    assert {key: row[0] for key, row in module.table} == {
        0: -1,
        2**63 - 1: -2,
        2**63: -3,
        2**64 - 1: -4,
    }


def test_no_way_of_dropping_a_lookup_leaks_a_ticket():
    module = Embedding(WIDTH)
    optimizer = psd.torch.SGD(module)
    ids = torch.arange(4)
    for _ in range(2500):  # a client has room for 4096 tickets
        module(ids)
        with torch.no_grad():
            module(ids)
    module(ids).sum().backward()
    optimizer.zero_grad()
    for _ in psd.torch.prefetch([ids] * 9, lambda batch: {module: batch}, depth=4):
        break
    assert module.table.stats()["pinned_tickets"] == 0
    assert module.table.count() == 0


@dataclasses.dataclass
class Record:
    ids: torch.Tensor
    more: dict


@pytest.mark.parametrize("depth", [0, 1, 8])
def test_look_ahead_changes_nothing(connect, client, device, depth):
    model = Model(device)
    train(model, psd.torch.Adagrad(model), range(30))
    expected = fingerprint(model)

    connect(job="ahead")
    model = Model(device)
    optimizer = psd.torch.Adagrad(model)
    model.bag.table.limit_cache(device_rows=64, host_rows=64)
    records = [Record(bags(seed)[0][None], {"offsets": bags(seed)[1]}) for seed in range(30)]
    loader = psd.torch.prefetch(
        records, lambda r: {model.bag: (r.ids[0], r.more["offsets"])}, depth
    )
    for seed, record in enumerate(loader):
        optimizer.zero_grad()
        loss_of(model(record.ids[0].to(device), record.more["offsets"]), seed).backward()
        optimizer.step()
    assert fingerprint(model) == expected
    assert len(loader) == 30


def test_look_ahead_fetches_each_batch_once_and_early():
    module = Embedding(WIDTH)
    batches = torch.arange(20).view(10, 2)
    deadline = time.monotonic() + 20
    for number, batch in enumerate(psd.torch.prefetch(batches, lambda b: {module: b[:1]}, 3)):
        module(batch[:1])
        while module.table.stats()["batches"] < min(number + 4, 10):
            assert time.monotonic() < deadline
            time.sleep(0.001)
    assert module.table.stats()["batches"] == 10


def test_look_ahead_follows_what_the_program_does_to_a_batch():
    module = Embedding(WIDTH)
    batches = [torch.tensor([number]) for number in range(10)]
    expected = module(torch.arange(100, 110))
    loader = psd.torch.prefetch(batches, lambda batch: {module: batch})
    with pytest.warns(RuntimeWarning, match="does not use the look-ahead"):
        assert torch.equal(torch.cat([module(batch + 100) for batch in loader]), expected)
    assert torch.equal(torch.cat([module(batch.add_(100)) for batch in loader]), expected)
    for batch in loader:
        assert not module.eval()(batch).any()
        module.train()


def test_a_loader_fails_where_it_would_without_look_ahead(device):
    module, seen = Embedding(WIDTH), []

    def broken():
        yield from torch.arange(3)
        raise OSError("cut")

    with pytest.raises(OSError, match="cut"):
        seen.extend(map(int, psd.torch.prefetch(broken(), lambda batch: {module: batch})))
    assert seen == [0, 1, 2]
    buffer = torch.zeros(1, dtype=torch.long, device=device)
    refilled = (buffer.fill_(number) for number in range(3))
    with pytest.raises(psd.InvalidError, match="not refill"):
        list(psd.torch.prefetch(refilled, lambda batch: {module: batch}))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_loader_workers_leave_the_client_alone():
    pair = Pair()
    data = [bags(seed)[:2] for seed in range(6)]
    loader = torch.utils.data.DataLoader(data, None, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        for seed, batch in enumerate(psd.torch.prefetch(loader, lambda b: {pair.ours: b})):
            loss_of(pair.ours(*batch), seed).backward()
            pair.our_optimizer.step()
        train(pair.theirs, pair.their_optimizer, range(6))
    pair.check()


def test_autocast_leaves_rows_in_float32(device):
    pair = Pair("sgd")
    ids, offsets, weights = bags(0)
    with torch.autocast(device, torch.bfloat16):
        output = pair.ours(ids, offsets, weights.bfloat16())
        (output @ torch.ones(WIDTH, 1, device=device)).sum().backward()
    expected = pair.theirs(ids, offsets, weights.bfloat16().float())
    expected.sum().backward()
    close(output, expected)
    for _, optimizer in pair:
        optimizer.step()
    pair.check()


def test_side_streams(device):
    if device == "cpu":
        pytest.skip("the CPU has no streams")
    pair, main, side = Pair(), torch.cuda.current_stream(), torch.cuda.Stream()
    for seed in range(20):
        with torch.cuda.stream(side):
            ids, offsets = (tensor.cuda() for tensor in bags(seed)[:2])
            torch.cuda._sleep(2_000_000)
            output = pair.ours(ids + 0, offsets)
            output.register_hook(lambda gradient: torch.cuda._sleep(2_000_000) or gradient + 0)
            loss_of(output, seed).backward()
        with torch.cuda.stream([main, side][seed % 2]):
            pair.our_optimizer.step()
    train(pair.theirs, pair.their_optimizer, range(20))
    pair.check()


def test_a_compiled_model_trains_alike(connect, client, device):
    model = Model(device)
    train(model, psd.torch.Adam(model), range(4))
    expected = model.bag.table.get(range(50))
    connect(job="compiled")
    model = Model(device)

    train(torch.compile(model, backend="aot_eager"), psd.torch.Adam(model), range(4))
    close(torch.from_numpy(model.bag.table.get(range(50))), torch.from_numpy(expected))


def test_a_collection_and_a_step_may_be_compiled():
    module = psd.torch.EmbeddingBagCollection({"a": 1}, init=psd.constant(0))
    step = torch.compile(psd.torch.SGD(module, lr=1).step, backend="eager")
    forward = torch.compile(module, backend="eager")
    for size in 1, 2, 3:
        batch = psd.torch.KeyedJaggedTensor.from_dict({"a": torch.full((size,), 7)})
        forward(batch)["a"].sum().backward()
        step()
    assert forward(batch).values().tolist() == [[-6]] * 3


def test_threads_may_share_a_module():
    module = EmbeddingBag(WIDTH).requires_grad_(False)
    inputs = [bags(seed, 3 + seed % 9)[:2] for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda each: module(*each), inputs))
    assert all(torch.equal(a, module(*each)) for a, each in zip(outputs, inputs, strict=True))


def test_modules_of_one_name_are_tied_and_others_start_differently():
    first, tied, other = Embedding(WIDTH, name="t"), EmbeddingBag(WIDTH, name="t"), Embedding(WIDTH)
    ids = torch.tensor([[3]])
    before = first(ids).detach()
    assert not torch.equal(before, other(ids))
    optimizer = psd.torch.Adagrad(nn.ModuleList([first, tied]), lr=1)
    (first(ids).sum() + tied(ids).sum()).backward()
    optimizer.step()
    close(tied(ids), before[0] - 1)


def test_a_gradient_needs_an_optimizer_or_a_frozen_table(device):
    model = Model(device)
    with pytest.raises(psd.InvalidError, match="has no optimizer"):
        model(*bags(0)[:2]).sum().backward()
    model.bag.requires_grad_(False)
    train(model, torch.optim.SGD(model.parameters()), [0])
    assert model.bag.table.count() == 0


def test_gradients_are_never_lost_or_changed_silently(device):
    module = Embedding(WIDTH)
    optimizer = psd.torch.SGD(module)
    gradient = torch.ones(1, WIDTH, device=device)
    module(torch.tensor([1])).backward(gradient)
    gradient += 1
    with pytest.raises(psd.InvalidError, match="changed in place"):
        optimizer.step()
    module.zero_grad()
    with pytest.raises(psd.InvalidError, match="cleared between backward and step"):
        optimizer.step()
    module(torch.tensor([2]))
    optimizer.step()
    assert module.table.count() == 0


def test_a_rate_that_is_a_tensor_may_change_in_place():
    module, rate = Embedding(1, init=psd.constant(0)), torch.tensor(1.0)
    optimizer = psd.torch.SGD(module, lr=rate)
    for _ in range(2):
        module(torch.tensor([1])).sum().backward()
        optimizer.step()
        rate *= 10
    assert module.table.get([1]) == -11


def test_the_profiler_and_gradient_hooks_see_a_step():
    module = Embedding(1, init=psd.constant(0))
    optimizer = psd.torch.SGD(module, lr=1)
    module.rows.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with torch.autograd.profiler.profile() as profile:
        module(torch.tensor([1])).sum().backward()
        optimizer.step()
    assert module.table.get([1]) == -1
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


def test_a_gradient_that_is_not_finite_is_skipped_with_a_warning(device):
    module = Embedding(1, init=psd.constant(1))
    optimizer = psd.torch.SGD(module, lr=1)
    ids = torch.tensor([1, 2])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module(ids).backward(torch.tensor([[float("nan")], [3]], device=device))
        optimizer.step()
        assert module(ids).tolist() == [[1], [-2]]
        optimizer.step()
    assert sum("finite" in str(warning.message) for warning in caught) == 1


IDS, ONE = torch.tensor([1, 2, 3]), torch.tensor([0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Embedding(1000, 16), "positional"),
        (lambda: EmbeddingBag(num_embeddings=9, embedding_dim=4), "num_embeddings"),
        (lambda: Embedding(4, max_norm=1), "max_norm"),
        (lambda: EmbeddingBag(4, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: Embedding(4, dtype=torch.float16), "float16"),
        (lambda: Embedding(4).half()(IDS), "float16"),
        (lambda: Embedding(4, device="meta"), "meta"),
        (lambda: Embedding(4, padding_idx=-1), "no last row"),
        (lambda: Embedding.from_pretrained(torch.ones(2, 2), padding_idx=0), "not zero"),
        (lambda: Embedding(4).weight, "load_rows"),
        (lambda: Embedding(4)(IDS.float()), "int32 or int64"),
        (lambda: (Embedding(4, name="t"), Embedding(5, name="t")), "width 4"),
        (lambda: torch.vmap(Embedding(4))(IDS), "torch.func"),
        (lambda: copy.deepcopy(Embedding(4)), "pickl"),
        (lambda: EmbeddingBag(4, mode="min"), "sum, mean, max"),
        (lambda: EmbeddingBag(4)(IDS), "1 dimension and offsets"),
        (lambda: EmbeddingBag(4)(IDS, ONE, IDS.float()), 'mode="mean"'),
        (lambda: EmbeddingBag(4, mode="sum")(IDS, ONE, ONE.float()), "shape"),
        (lambda: psd.torch.SGD(Embedding(4), momentum=0.9), "momentum"),
        (lambda: psd.torch.Adam(Embedding(4), weight_decay=0.1), "weight_decay"),
        (lambda: psd.torch.Adam(Embedding(4), fused=True), "fused"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(call, message):
    with pytest.raises((TypeError, psd.Error, NotImplementedError), match=message):
        call()


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_bad_offsets_are_refused(mode):
    module = EmbeddingBag(4, mode=mode, include_last_offset=True)
    for offsets in [1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [0, -1, 3], [0], []:
        with pytest.raises(psd.InvalidError, match="offsets"):
            module(IDS, torch.tensor(offsets, dtype=torch.long))
