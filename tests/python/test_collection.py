"""EmbeddingBagCollection against one nn.EmbeddingBag for each table."""

import enum
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import IDS, bags, close, initial, loss_of
from torch import nn

import psd.torch
from psd.torch import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

pytestmark = pytest.mark.usefixtures("client")
Pooling = enum.Enum("Pooling", ["SUM", "MEAN"])
FEATURES = ["unused", "d", "a", "b", "c"]


def configs(weighted):
    mean = "sum" if weighted else "mean"
    return [
        EmbeddingBagConfig("first", 4, ["a", "b"]),
        EmbeddingBagConfig("wide", 7, ["c"], mean),
        SimpleNamespace(  # as TorchRec's are
            name="last",
            embedding_dim=4,
            num_embeddings=IDS,
            feature_names=["d", "a"],
            pooling=Pooling[mean.upper()],
        ),
    ]


class Reference(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.embedding_bags = nn.ModuleDict()
        for seed, table in enumerate(tables):
            mode = getattr(table.pooling, "name", table.pooling).lower()
            rows = initial(seed, width=table.embedding_dim)
            self.embedding_bags[table.name] = nn.EmbeddingBag.from_pretrained(
                rows, False, mode=mode
            )

    def forward(self, inputs):
        calls = [(self.embedding_bags[t.name], f) for t in self.tables for f in t.feature_names]
        return torch.cat([bag(*inputs[feature]) for bag, feature in calls], 1)


def jagged(inputs, device):
    parts = list(inputs.values())
    lengths = torch.cat([part[1].diff(append=torch.tensor([len(part[0])])) for part in parts])
    ids, weights = (
        torch.cat([part[i] for part in parts]) if i < len(parts[0]) else None for i in (0, 2)
    )
    return KeyedJaggedTensor(list(inputs), ids, weights, lengths).to(device)


def check_rows(ours, theirs):
    for name, bag in theirs.embedding_bags.items():
        table, key_add = ours.locate(name)
        rows = table.get(np.arange(IDS, dtype=np.uint64) + np.uint64(key_add))
        close(torch.from_numpy(rows), bag.weight.detach())


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("weights", [None, "fixed", "learnt"])
def test_training_matches_torch(device, weights, clip):
    theirs = Reference(configs(weights))
    ours = EmbeddingBagCollection(configs(weights), is_weighted=bool(weights))
    settings = {"lr": 0.1, "initial_accumulator_value": 0.01}
    optimizers = (
        psd.torch.Adagrad(ours, **settings),
        torch.optim.Adagrad(theirs.parameters(), **settings),
    )
    ours.load_state_dict(theirs.state_dict())
    for seed in range(20):
        order = FEATURES[::-1] if seed % 3 else FEATURES
        inputs = {
            f: bags(5 * seed + n, 5 + seed)[: 3 if weights else 2] for n, f in enumerate(order)
        }
        batch = jagged(inputs, device)
        if weights == "learnt":
            for tensor in batch.weights_or_none(), *(part[2] for part in inputs.values()):
                tensor.requires_grad_()
        outputs = ours(batch).values(), theirs(inputs)
        close(*outputs)
        for output in outputs:
            loss_of(output, seed).backward()
        if weights == "learnt":
            expected = [
                torch.zeros_like(w) if w.grad is None else w.grad for *_, w in inputs.values()
            ]
            close(batch.weights_or_none().grad, torch.cat(expected))
        if clip:
            close(
                psd.torch.clip_grad_norm_(ours, 0.1),
                nn.utils.clip_grad_norm_(theirs.parameters(), 0.1),
            )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    check_rows(ours, theirs)


def test_output_is_keyed_as_in_torchrec(device):
    module = EmbeddingBagCollection(configs(False))
    output = module(jagged({f: bags(n)[:2] for n, f in enumerate(FEATURES)}, device))
    assert output.keys() == ["a@first", "b", "c", "d", "a@last"]
    assert output.length_per_key() == [4, 4, 7, 4, 4]
    assert torch.equal(output["c"], output.values()[:, 8:15])
    assert torch.equal(output.to_dict()["d"], output["d"])


def test_input_may_be_anything_of_that_shape():
    module = EmbeddingBagCollection({"a": 3, "b": 3})
    ids = torch.tensor([[1, 2], [3, 4]])
    ours = KeyedJaggedTensor.from_dict({"a": ids, "b": ids[:, 0]})
    lengths = torch.tensor([2, 2, 1, 1], dtype=torch.int32)
    other = SimpleNamespace(keys=ours.keys, values=ours.values().int, lengths=lambda: lengths)
    assert torch.equal(module(other).values(), module(ours).values())
    same_ids = module(KeyedJaggedTensor.from_dict({"a": ids, "b": ids}))
    assert not torch.equal(same_ids["a"], same_ids["b"])
    assert module(KeyedJaggedTensor.from_dict({"a": ids[:0], "b": ids[:0]})).values().shape == (
        0,
        6,
    )

    with pytest.raises(psd.InvalidError, match="no feature 'b'"):
        module(KeyedJaggedTensor.from_dict({"a": ids}))
    with pytest.raises(psd.InvalidError, match="same number of bags"):
        module(KeyedJaggedTensor(["a", "b"], ids[0], lengths=torch.tensor([1, 1, 0])))
    other.variable_stride_per_key = lambda: True
    with pytest.raises(NotImplementedError, match="variable_stride_per_key"):
        module(other)


def test_shards_of_torchrec_load():
    theirs = Reference(configs(False))
    ours = EmbeddingBagCollection(configs(False))

    def sharded(weight):
        shards = [
            SimpleNamespace(tensor=weight[a:b], metadata=SimpleNamespace(shard_offsets=[a, 0]))
            for a, b in [(100, IDS), (0, 100)]
        ]
        return SimpleNamespace(local_shards=lambda: shards)

    ours.load_state_dict({key: sharded(value) for key, value in theirs.state_dict().items()})
    check_rows(ours, theirs)
    with pytest.raises(RuntimeError, match=r"Missing.*last"):
        ours.load_state_dict(dict(list(theirs.state_dict().items())[:2]))


def test_accumulation_may_pass_the_slots_of_one_push():
    names = [f"f{number}" for number in range(100)]
    module = EmbeddingBagCollection(dict.fromkeys(names, 2), init=psd.constant(0))
    optimizer = psd.torch.Adagrad(module, lr=1, initial_accumulator_value=40**2 - 1)
    batch = KeyedJaggedTensor.from_dict(dict.fromkeys(names, torch.tensor([7])))
    for _ in range(42):
        module(batch).values().sum().backward()
    optimizer.step()
    close(module(batch).values(), torch.full((1, 200), -42 / (40**2 - 1 + 42**2) ** 0.5))
