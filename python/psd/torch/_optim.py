"""torch's optimizers, extended to rows. Dense parameters are left to the class they derive from."""

import dataclasses
import operator
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from psd import Client, InvalidError, TableSpec
from psd._spec import c_optimizer
from psd.torch._import import write_replicated
from psd.torch._module import refuse
from psd.torch._rows import Rows, rows_of
from psd.torch._session import Session


def _give_optimizer(tables: Iterable[Rows], kind: str, settings: Mapping[str, float]) -> None:
    """A table that was used before it had an optimizer was made for SGD, and is now rebuilt."""
    rebuilds: dict[Session, dict[str, TableSpec]] = {}
    writable = [rows for rows in tables if not rows.session.client.read_only]
    optimizer = {"optimizer": kind, "settings": settings}
    for rows in writable:
        stored = rows.stored()
        spec = dataclasses.replace(rows.spec(stored.spec if stored else None), **optimizer)  # type: ignore[arg-type]
        if stored and stored.spec.optimizer == "sgd" != kind and not stored.pushes:
            _ = rows.table  # any other difference is an error
            rebuilds.setdefault(rows.session, {})[rows.name] = spec
        else:
            rows.session.client.table(rows.name, spec)
    for session, specs in rebuilds.items():
        session.alone(lambda client, specs=specs: _rebuild(client, specs), keep_changes=True)  # type: ignore[misc]
    for rows in writable:
        rows.optimizer = optimizer


def _rebuild(client: Client, specs: dict[str, TableSpec]) -> None:
    for name, spec in specs.items():
        new = client.table(uuid.uuid4().hex, spec)
        for rows in client.table(name).scan():
            new.set(rows.keys, rows.weights)
        client.drop_table(name)
        client.rename_table(new.name, name)


class _Optimizer(torch.optim.Optimizer):
    _kind: ClassVar[str]
    _state: ClassVar[tuple[str, ...]] = ()  # torch's names for what the rows keep
    _NOT_FOR_ROWS = ("weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "maximize")

    def __init__(self, params: Any, *arguments: Any, **options: Any) -> None:
        self._rows: list[list[Rows]] = []  # for each group
        self._c_optimizers: dict[int, tuple[object, bytes]] = {}  # for each group, by its options
        self._sessions: list[Session] = []
        self._has_dense = False
        params = params.parameters() if isinstance(params, nn.Module) else params
        super().__init__(params, *arguments, **options)
        self._options_of = operator.itemgetter(*self.defaults)

    def _settings(self, group: dict[str, Any]) -> dict[str, float]:
        """The group's options, by their names in psd_optimizer."""
        if any(map(group.get, self._NOT_FOR_ROWS)):
            refuse(
                **{f"{name} in a group with rows": group.get(name) for name in self._NOT_FOR_ROWS}
            )
        return {"rate": float(group["lr"])}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        refuse(**{name: group.get(name) for name in ("fused", "capturable", "differentiable")})
        owners = [rows_of(parameter) for parameter in group["params"]]
        tables = list(dict.fromkeys(rows for rows in owners if rows))
        if any(rows in earlier for rows in tables for earlier in self._rows):
            raise InvalidError("some rows appear in more than one parameter group")
        if tables:
            _give_optimizer(tables, self._kind, self._settings(group))
        group["params"] = [
            r.probe if r else p for r, p in zip(owners, group["params"], strict=True)
        ]
        self.param_groups.append(group)
        self._rows.append(tables)
        self._sessions = list(dict.fromkeys([*self._sessions, *(rows.session for rows in tables)]))
        self._has_dense |= not all(owners)

    def _c_optimizer(self, index: int) -> bytes:
        group = self.param_groups[index]
        options, known = self._options_of(group), self._c_optimizers.get(index)
        if known is None or known[0] != options:
            packed = bytes(c_optimizer(self._kind, self._settings(group)))
            mutable = any(isinstance(o, Tensor | list) for o in (*options, *group.get("betas", ())))
            known = self._c_optimizers[index] = None if mutable else options, packed
        return known[1]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that have gradients, uses those up, and ends a step of the job."""
        return self._step_eagerly(closure)

    step.hooked = True  # type: ignore[attr-defined]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_eagerly(self, closure: Callable[[], Any] | None) -> Any:
        """torch's wrapper takes as long as the step. `hooked` keeps it off until it is needed."""
        observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        return self._observed_step(closure) if observed else self._step(closure)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for session in self._sessions:
            session.current_step()
        pushes = [
            (rows, self._c_optimizer(index))
            for index, tables in enumerate(self._rows)
            for rows in tables
            if rows.ready_to_push()
        ]
        for rows, optimizer in pushes:
            rows.push(optimizer)
        if self._has_dense:
            step: Any = super().step
            # torch wraps each class's step to run the hooks, which must not run twice.
            step.__wrapped__(self) if getattr(step, "hooked", False) else step()
        for session in self._sessions:
            session.end_step()
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for tables in self._rows:
            for rows in tables:
                rows.clear()
        if self._has_dense:
            super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes that of nn.Embedding's optimizer, and writes its state to the rows."""
        states = dict(state_dict["state"])
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        imports = []
        for number, parameter in zip(numbers, parameters, strict=False):
            rows, state = rows_of(parameter), states.get(number, {})
            if rows and self._state and state.get(self._state[0], parameter).shape != (2,):
                imports.append((rows, states.pop(number)))
        groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "state": states, "param_groups": groups})
        for rows, state in imports:
            write_replicated(rows, 0, None, *(state[name] for name in self._state))
            rows.table.pushes = int(state["step"])


class SGD(_Optimizer, torch.optim.SGD):
    """torch.optim.SGD. Like the other three, it takes a module, parameters or groups."""

    _kind = "sgd"


class Adagrad(_Optimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad."""

    _kind = "adagrad"
    _state = ("sum",)

    def _settings(self, group: dict[str, Any]) -> dict[str, float]:
        settings = super()._settings(group)
        settings["epsilon"] = group["eps"]
        settings["rate_decay"] = group["lr_decay"]
        settings["initial_accumulator"] = group["initial_accumulator_value"]
        return settings


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator a row, of mean squares. Dense parameters keep one a weight."""

    _kind = "rowwise-adagrad"

    def __init__(self, params: Any, *arguments: Any, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(params, *arguments, eps=eps, **options)


class Adam(_Optimizer, torch.optim.Adam):
    """torch.optim.SparseAdam for rows, and torch.optim.Adam for dense parameters."""

    _kind = "adam"
    _state = ("exp_avg", "exp_avg_sq")

    def _settings(self, group: dict[str, Any]) -> dict[str, float]:
        settings = super()._settings(group)
        settings["epsilon"] = group["eps"]
        settings["beta1"], settings["beta2"] = map(float, group["betas"])
        return settings


def dense_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The module's parameters, without those that stand for rows."""
    return [parameter for parameter in module.parameters() if not rows_of(parameter)]


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_, counting and scaling the rows' gradients too. Collective."""
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise InvalidError(f"norm_type is {norm_type}, and must be positive")
    dense = [parameter for parameter in parameters if not rows_of(parameter)]
    tables = [r for r in dict.fromkeys(map(rows_of, parameters)) if r and r.has_gradient()]

    parts = [parameter.grad for parameter in dense if parameter.grad is not None]
    for rows in tables:
        gradient = rows.summed()[1].mul_(rows.scale() / rows.session.client.ranks)
        # In float64, since the error of a long float32 sum would show in the clipped gradients.
        norm = torch.linalg.vector_norm(gradient, norm_type, dim=1).double()
        norm = torch.linalg.vector_norm(norm, norm_type) if len(norm) else norm.sum()
        exchange = rows.session.exchange
        parts.append((exchange.gather(norm) if exchange else norm).float())
    total = nn.utils.get_total_norm(parts, norm_type, error_if_nonfinite)
    nn.utils.clip_grads_with_norm_(dense, max_norm, total)
    if tables:
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0).item()
        for rows in tables:
            rows.scale(factor)
    return total
