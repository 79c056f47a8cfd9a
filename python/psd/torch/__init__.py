"""Embedding modules and optimizers for PyTorch, whose rows live in psd.

A module (_embedding, _collection, on _module) checks its input and describes it as _bags. _lookup
gives those to the library's kernels (_fused), or else pools them in torch (_pooling), with rows
from other ranks (_exchange). _rows holds the gradients of backward until _optim pushes them.
"""

from psd.torch._checkpoint import latest, load, save
from psd.torch._collection import EmbeddingBagCollection, EmbeddingBagConfig
from psd.torch._dense import DenseParameters
from psd.torch._embedding import Embedding, EmbeddingBag
from psd.torch._jagged import KeyedJaggedTensor, KeyedTensor
from psd.torch._optim import SGD, Adagrad, Adam, RowwiseAdagrad, clip_grad_norm_, dense_parameters
from psd.torch._prefetch import prefetch
from psd.torch._session import connect, exchange_stats

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "DenseParameters",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "connect",
    "dense_parameters",
    "exchange_stats",
    "latest",
    "load",
    "prefetch",
    "save",
]
