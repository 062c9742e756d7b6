"""Measures how much 8-bit moments would change Adam's updates, while training in 32 bits."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ..disk import replace_file
from ..distributed.peers import Peers
from ..distributed.shards import local, reduce_over_shards, whole
from ..plots import heat_map_svg
from .adam import Adam
from .moments import State, is_large
from .schemes import SCHEMES, UserScheme, apply_scheme

_TABLES = {"counts": torch.int64, "absolute_error": torch.float32, "relative_error": torch.float32}
_SAVE_INTERVAL = 100
_RELATIVE_FLOOR = 1e-6  # Keeps the relative error of a zero update finite.
_CPU_PIECE = 2**17


class AnalysisAdam(Adam):
    """Takes AdamW's steps with fp32 moments, and tabulates the error that quantizing the moments would cause.

    `bnb_analysis` is "dynamic-blockwise", "dynamic", "linear", "quantile", or a function `(moment, signed)` that
    returns uint8 codes and the values that they stand for. Parameters of at least `min_8bit_size` elements are
    analysed. With `savedir`, the results are saved every 100 steps. Every rank holds the tables of the whole model.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bnb_analysis: str | UserScheme = "dynamic-blockwise",
        savedir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if not callable(bnb_analysis) and bnb_analysis not in SCHEMES:
            raise ValueError(f"bnb_analysis must be one of {list(SCHEMES)} or a function, not {bnb_analysis!r}.")
        self.bnb_analysis = bnb_analysis
        self.savedir = None if savedir is None else Path(savedir)
        self.parameter_names: dict[Tensor, str] = {}
        super().__init__(params, lr, betas, eps, weight_decay, **options)
        self.param_groups[0]["steps_taken"] = 0
        if self.savedir is not None and Peers.world().rank == 0:
            self.savedir.mkdir(parents=True, exist_ok=True)  # A bad path should fail now, not after 100 steps.

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("bnb_analysis", "savedir", "parameter_names")}
        return super().__getstate__() | ours

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Only the name, since a checkpoint cannot hold a function.
        if param_group.setdefault("bnb_analysis", self._scheme_name) != self._scheme_name:
            raise ValueError("bnb_analysis is the same for all groups. Pass it to AnalysisAdam itself.")
        super().add_param_group(param_group)

    def tables(self) -> dict[str, dict[str, Tensor]]:
        """By parameter name: `counts`, and the sums `absolute_error` and `relative_error`, at [code 1, code 2]."""
        tables = {}
        position = 0
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                state = self.state.get(parameter, {})
                if "counts" in state:
                    name = group["param_names"][index] if "param_names" in group else f"parameter_{position}"
                    name = self.parameter_names.get(parameter, name)
                    tables[name] = {key: state[key].to("cpu", copy=True) for key in _TABLES}
                position += 1
        return tables

    def summary(self) -> dict[str, dict[str, float]]:
        """By parameter name, worst first: the number of updates seen, and their mean absolute and relative error."""
        return _summary(self.tables())

    def heat_map(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Draws the tables of parameter `name`, or of all together, as an SVG file. Only rank 0 writes."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"The heat map is an SVG file: end {str(path)!r} with .svg.")
        tables = self.tables()
        if name is not None and name not in tables:
            raise ValueError(f"No parameter named {name!r} has been analysed. Choose from {list(tables)}.")
        if Peers.world().rank == 0:
            replace_file(Path(path), heat_map_svg(self._scheme_name, tables, name))

    def save(self, directory: str | os.PathLike[str] | None = None) -> None:
        """Writes NAME.safetensors for each parameter, summary.json and heat_map.svg. Only rank 0 writes."""
        directory = self.savedir if directory is None else Path(directory)
        if directory is None:
            raise ValueError("save() needs a directory. Pass one, or build AnalysisAdam with savedir.")
        if Peers.world().rank > 0:
            return
        tables = self.tables()
        for name, table in tables.items():
            metadata = {"name": name, "scheme": self._scheme_name}
            replace_file(directory / f"{quote(name, safe='')}.safetensors", safetensors.torch.save(table, metadata))
        replace_file(directory / "summary.json", json.dumps(_summary(tables), indent=2).encode())
        replace_file(directory / "heat_map.svg", heat_map_svg(self._scheme_name, tables, None))

    @property
    def _scheme_name(self) -> str:
        scheme = self.bnb_analysis
        return scheme if isinstance(scheme, str) else f"{getattr(scheme, '__name__', type(scheme).__name__)}()"

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, part = self.state[parameter], local(parameter)
        weights = part.float()
        tensors = ([weights], [gradient.float()], [local(state["state1"])], [local(state["state2"])])
        options = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
        step = torch.tensor(float(state["step"]), device="cpu")
        adamw(*tensors, [], [step], amsgrad=False, maximize=False, **options)  # type: ignore[arg-type]
        if weights is not part:
            part.copy_(weights)
        state["step"] += 1
        if is_large(parameter, group):
            self._analyse(parameter, state, group)

    def _analyse(self, parameter: Tensor, state: State, group: Mapping[str, Any]) -> None:
        first, second = local(state["state1"]), local(state["state2"])
        first_codes, first_rounded = apply_scheme(self.bnb_analysis, first, True, parameter)
        second_codes, second_rounded = apply_scheme(self.bnb_analysis, second, False, parameter)
        first, second = first.view(-1), second.view(-1)
        first_bias, second_bias = (1 - float(beta) ** state["step"] for beta in group["betas"])

        def update(first: Tensor, second: Tensor) -> Tensor:
            return (first / first_bias) / ((second / second_bias).sqrt() + group["eps"])

        sums = first.new_zeros(len(_TABLES), 256 * 256, dtype=torch.float64)
        length = _CPU_PIECE if first.is_cpu else 2**24  # Bounds the temporary tensors.
        for start in range(0, len(first), length):
            piece = slice(start, start + length)
            exact = update(first[piece], second[piece])
            error = (update(first_rounded[piece], second_rounded[piece]) - exact).abs()
            cells = first_codes[piece].long() * 256 + second_codes[piece]
            terms = (torch.ones_like(error), error, error / (exact.abs() + _RELATIVE_FLOOR))
            for total, term in zip(sums, terms, strict=True):
                total.scatter_add_(0, cells, term.double())
        # Summing at every step leaves nothing to communicate later, so one rank alone can read or save the tables.
        reduce_over_shards(sums, parameter)
        for (key, dtype), total in zip(_TABLES.items(), sums, strict=True):
            state[key] = state.get(key, 0) + total.view(256, 256).to(dtype)

    def _after_step(self) -> None:
        first = self.param_groups[0]
        first["steps_taken"] = first.get("steps_taken", 0) + 1
        if self.savedir is not None and first["steps_taken"] % _SAVE_INTERVAL == 0:
            try:
                self.save()
            except OSError as error:
                # Raising on the one rank that writes would strand the others, and the tables are still in memory.
                warnings.warn(f"AnalysisAdam could not save to {self.savedir}: {error}", stacklevel=2)

    def _restore(self, group_index: int, index: int, saved: State, saved_group: Mapping[str, Any]) -> State:
        state = super()._restore(group_index, index, saved, saved_group)
        # Another scheme's codes mean something else, so its tables cannot be continued.
        if "counts" in saved and saved_group.get("bnb_analysis") == self._scheme_name:
            device = state["state1"].device
            state |= {key: whole(saved[key]).to(device, dtype, copy=True) for key, dtype in _TABLES.items()}
        return state

    def _check_options(self, options: Mapping[str, Any]) -> None:
        super()._check_options(options)
        if options["optim_bits"] != 32:
            raise ValueError("AnalysisAdam compares against 32-bit state. Remove optim_bits.")


def _summary(tables: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, float]]:
    rows = {}
    for name, table in tables.items():
        count = int(table["counts"].sum())
        errors = {key: table[key].double().sum().item() / count for key in ("absolute_error", "relative_error")}
        rows[name] = {"count": count} | errors
    return dict(sorted(rows.items(), key=lambda row: -row[1]["absolute_error"]))
