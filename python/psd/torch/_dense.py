"""A model's dense parameters, kept and optimized on the servers."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from psd import Client, Dense, InvalidError
from psd.torch._rows import rows_of
from psd.torch._session import session_of


class DenseParameters:
    """Pushes each parameter's gradient as soon as backward has it, and pulls after each step.

    The arrays are named `prefix` plus the parameter's name. Those that the job has already keep
    their values. Gradients are used up, so the optimizer that steps the rows passes these by.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: str = "sgd",
        settings: Mapping[str, float] | None = None,
        *,
        send_every: int = 0,
        prefix: str = "dense/",
        client: Client | None = None,
    ) -> None:
        self._session = session = session_of(client)
        self._parameters = {n: p for n, p in module.named_parameters() if not rows_of(p)}
        for name, p in self._parameters.items():
            if p.dtype is not torch.float32 or p.device != session.device or not p.is_contiguous():
                raise InvalidError(f'"{name}" must be contiguous float32 on {session.device}')
        self.arrays: dict[str, Dense] = {
            name: session.client.dense(
                prefix + name, p.detach().cpu().numpy(), optimizer, settings, send_every=send_every
            )
            for name, p in self._parameters.items()
        }
        for name, p in self._parameters.items():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(partial(self._push, self.arrays[name]))  # type: ignore[no-untyped-call]
        session.client._after_steps.append(self.pull)
        self.pull()

    def _push(self, array: Dense, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            gradient, parameter.grad = parameter.grad.to_dense().contiguous(), None
            scale = 1 / self._session.client.ranks
            array._push_from(gradient.data_ptr(), scale, self._session.stream())

    def pull(self) -> None:
        for name, parameter in self._parameters.items():
            self.arrays[name]._pull_to(parameter.data_ptr(), self._session.stream())
            torch.autograd.graph.increment_version(parameter)
