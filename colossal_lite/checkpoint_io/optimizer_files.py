"""An optimizer and a scheduler as portable files, with the state keyed by each parameter's position."""

import copy
import re
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compat import last_rates, tree_leaves
from ..distributed import shards
from ..distributed.peers import Peers
from ..distributed.stages import Absent
from ..interface.optimizer import parameters_of
from . import layout
from .files import from_plain_data, plain_data, read_file, write_file
from .gather import entry_of, joined
from .writing import Destination, Save, one_file

# These choose a kernel for this run's devices and layout, and say nothing about the training.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_FULL_SIZE_STATE = re.compile("(max_)?exp_avg(_sq)?|momentum_buffer|square_avg|sum|state[12]")


def fit_groups(optimizer: Optimizer, saved: list[dict[str, Any]], source: Path) -> list[dict[str, Any]]:
    """The saved groups, ready for this optimizer's `load_state_dict`."""
    sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (optimizer.param_groups, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"{source} has groups of {saved_sizes} parameters, but the optimizer has {sizes}. Build it as it was built."
        )
    options, saved_options = (set(group) - {*_LOCAL_OPTIONS, "initial_lr"} for group in (optimizer.defaults, saved[0]))
    # Our Adam and bitsandbytes' have different options, and the same state.
    is_low_bit = all(names & {"optim_bits", "t_alpha"} for names in (options, saved_options))
    if not is_low_bit and options - saved_options and saved_options - set(optimizer.param_groups[0]):
        raise ValueError(
            f"{source} is from another kind of optimizer: it has {sorted(saved_options)}, and "
            f"{type(optimizer).__name__} has {sorted(options)}. Use the same class."
        )
    return [
        live | old | {option: live[option] for option in _LOCAL_OPTIONS[1:] if option in live}
        for live, old in zip(optimizer.param_groups, saved, strict=True)
    ]


def require_unsharded(key: Any, state: Any) -> Any:
    """State that an optimizer keeps under a name of its own has no parameter to say how it is sharded."""
    if any(isinstance(value, DTensor) for value in tree_leaves(state)):
        raise TypeError(
            f"The optimizer keeps sharded state under {key!r}, and not under a parameter, so it can't be saved. "
            "Use TorchDDPPlugin, or another optimizer."
        )
    return state


def prepare_save(state: dict[str, Any], target: Destination, peers: Peers) -> Save:
    entries = {
        index: joined({key: entry_of(value, peers, target.use_async) for key, value in values.items()})
        if isinstance(index, int)
        else entry_of(copy.deepcopy(require_unsharded(index, values)), peers)
        for index, values in sorted(state["state"].items(), key=lambda item: (isinstance(item[0], str), item[0]))
    }
    groups = from_plain_data(plain_data(state["param_groups"], "The optimizer's param_groups"))
    if not target.shard:
        return one_file(target.path, joined({"state": joined(entries), "param_groups": entry_of(groups, peers)}))

    def write_groups(staged: Path) -> dict[str, Any]:
        write_file(staged / (name := f"pytorch_optim_group{target.tag}.bin"), groups, use_safetensors=False)
        return {"param_groups": name}

    return target.in_shards("optimizer", layout.optimizer_names(target.tag), entries, write_groups)


def load(optimizer: Optimizer, path: Path, peers: Peers) -> None:
    with peers.failing_together():
        source = layout.locate(path, layout.optimizer_names())
        is_index = source.suffix == ".json"
        groups = fit_groups(optimizer, _read_groups(source, is_index), source)
        positions = [position for group in groups for position in group["params"]]
        parameters = dict(zip(positions, parameters_of(optimizer), strict=True))
        state: dict[Any, Any] = {}
        for file, content in layout.contents(source, checked_by=peers if is_index else None):
            for position, values in (content if is_index else content["state"]).items():
                if isinstance(position, str) and not position.isdigit():
                    state[position] = values
                    continue
                if position not in parameters:
                    raise ValueError(f"{file} has state for parameter {position!r}, which is in none of its groups.")
                if isinstance(parameter := parameters[position], Absent):
                    continue
                for key in [key for key in values if _FULL_SIZE_STATE.fullmatch(str(key))]:
                    if isinstance(values[key], Tensor) and values[key].shape != parameter.shape:
                        raise ValueError(
                            f"{file}: {key} of parameter {position} has shape {tuple(values[key].shape)}, but the "
                            f"parameter has {tuple(parameter.shape)}. It was saved for another model."
                        )
                state[position] = {key: shards.follow_parameter(parameter, value) for key, value in values.items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _read_groups(source: Path, is_index: bool) -> list[dict[str, Any]]:
    if is_index:
        name = (layout.read_index(source).get("metadata") or {}).get("param_groups")
        groups = read_file(layout.file_beside(source, name)) if isinstance(name, str) else None
    else:
        content = read_file(source)
        groups = content.get("param_groups") if isinstance(content, dict) and "state" in content else None
    if not isinstance(groups, list):
        raise ValueError(f"{source} isn't an optimizer's checkpoint: it has no param_groups.")
    return groups


def check_scheduler_state(scheduler: Any, state: Any, source: Path) -> None:
    expected = {key for key in scheduler.state_dict() if not key.startswith("_")}
    if not isinstance(state, dict) or expected - set(state):
        raise ValueError(f"{source} wasn't saved from a {type(scheduler).__name__}. Use the same kind of scheduler.")


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    scheduler.load_state_dict(state)
    # A scheduler only sets the rate in step(), so the next update would use the rate of step 0.
    if (rates := last_rates(state)) is not None:
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
