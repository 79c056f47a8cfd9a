"""Learns which items users like, with a row for every id that it meets. Takes no arguments."""

import tempfile
from collections.abc import Iterator

import torch
from torch import nn

import psd.torch


def batches(count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for _ in range(count):
        ids = torch.randint(1000, (256, 2)) * 1_000_000_007  # any int64 is an id
        yield ids, ((ids[:, 0] % 2 == 0) & (ids[:, 1] % 3 > 0)).float()


with tempfile.TemporaryDirectory() as folder, psd.torch.connect(f"local:{folder}") as client:
    embedding = psd.torch.Embedding(16)  # was nn.Embedding(vocabulary_size, 16)
    model = nn.Sequential(embedding, nn.Flatten(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    model.to(client.device)
    optimizer = psd.torch.Adagrad(model.parameters(), lr=0.2)  # was torch.optim.Adagrad

    # Optional: fetch the rows of the coming batches while this one trains.
    loader = psd.torch.prefetch(batches(300), lambda batch: {embedding: batch[0]})
    for step, (ids, liked) in enumerate(loader, 1):
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids)[:, 0], liked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    name = psd.torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    print(f"saved {embedding.table.count()} rows and the dense weights as {name}")
