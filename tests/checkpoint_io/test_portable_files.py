"""save_model, save_optimizer and their loads: files that any plugin and rank count can read."""

import json
import os
import pickle
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file

from colossal_lite import Booster, launch
from colossal_lite.checkpoint_io import GeneralCheckpointIO, merge, writing
from colossal_lite.quantization import quantize_model
from colossal_lite.testing import free_port
from tests.models import (
    Net,
    adamw,
    assert_close,
    assert_identical,
    boosted,
    fill_with_junk,
    lora,
    nf4,
    sgd,
    tiny,
    train,
    trainable,
    weights,
)
from tests.ranks import process_index, run_ranks, run_unlaunched

SHARDED = {"shard": True, "size_per_shard": 0.05}
LAYOUTS = {
    "one.pt": {},
    "one.safetensors": {"use_safetensors": True, "use_async": True},
    "bin": SHARDED | {"prefix": "ema", "use_async": True},
    "safe": SHARDED | {"use_safetensors": True},
}


def warming_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)


def a_run(plugin, quantized, **options):
    model = tiny(tie_word_embeddings=True)
    booster, model, optimizer = boosted(plugin, model, adamw, quantization=nf4() if quantized else None, **options)
    return booster, model, optimizer, warming_up(optimizer)


def save_all(plugin, quantized, folder, **options):
    booster, model, optimizer, scheduler = a_run(plugin, quantized, **options)
    saved = weights(train(model, optimizer, "llama", range(2), scheduler), only_trainable=False)
    booster.save_lr_scheduler(scheduler, folder / "scheduler.pt")
    for name, layout in LAYOUTS.items():
        booster.save_model(model, folder / name, **layout)
        layout = {key: value for key, value in layout.items() if key != "use_safetensors"}
        booster.save_optimizer(optimizer, folder / (name if layout.get("shard") else f"{name}.optim"), **layout)
    booster.save_model(model, folder / "last.pt", use_async=True)
    # These steps run while that save is being written, and must not show in it.
    later = weights(train(model, optimizer, "llama", range(2, 4), scheduler))
    booster.wait_for_saves()
    assert_identical(torch.load(folder / "last.pt"), torch.load(folder / "one.pt"))
    return saved, later


def load_all(plugin, quantized, folder):
    results = []
    for number, (name, layout) in enumerate(LAYOUTS.items()):
        booster, model, optimizer, scheduler = a_run(plugin, quantized)
        fill_with_junk(model)
        booster.load_model(model, folder / name)
        loads = [
            (booster.load_optimizer, optimizer, name if layout.get("shard") else f"{name}.optim"),
            (booster.load_lr_scheduler, scheduler, "scheduler.pt"),
        ]
        for load, target, path in loads[:: 1 if number % 2 else -1]:
            load(target, folder / path)
            assert optimizer.param_groups[0]["lr"] == pytest.approx(3e-3)
        loaded = weights(model, only_trainable=False)
        results.append((loaded, weights(train(model, optimizer, "llama", range(2, 4), scheduler))))
    return results


@pytest.mark.parametrize(
    ("writer", "reader", "quantized"),
    [
        (("ddp", 2), ("fsdp", 3), False),
        (("fsdp", 3), (None, 1), False),
        (("fsdp-qlora", 2), ("ddp", 1), True),
        ((None, 1), ("fsdp-qlora", 3), True),
    ],
)
def test_what_one_plugin_writes_another_loads(writer, reader, quantized, tmp_path):
    saved, later = run_ranks(writer[1], save_all, writer[0], quantized, tmp_path)[0]
    for loaded, continued in run_ranks(reader[1], load_all, reader[0], quantized, tmp_path)[-1]:
        assert_identical(loaded, saved)
        assert_close(continued, later, 1e-4, saved)
    assert not [path for path in tmp_path.rglob("*") if path.name.startswith(".") or path.is_symlink()]


def test_a_sharded_folder_opens_with_from_pretrained(tmp_path):
    saved, _ = run_ranks(2, save_all, "fsdp", False, tmp_path, plugin_options={"shard_size": 1})[0]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "safe", output_loading_info=True)
    assert not any(report.values())
    assert_identical(weights(model), saved)
    files = sorted((tmp_path / "safe").glob("model-*.safetensors"))
    assert len(files) > 4 and files[0].name == "model-00001.safetensors"
    assert all(sum(tensor.nbytes for tensor in load_file(file).values()) <= 0.05 * 2**20 for file in files)
    names = {path.name for path in (tmp_path / "bin").iterdir()}
    assert {"pytorch_model.ema-00001.bin", "pytorch_model.bin.index.ema.json", "pytorch_optim_group.ema.bin"} <= names


def test_files_laid_out_as_colossalai_lays_them_out_load(tmp_path):
    model = Net()
    optimizer = adamw(model)
    train(model, optimizer, "net", range(2))
    state = optimizer.state_dict()
    halves = [{key: value for key, value in state["state"].items() if key % 2 == half} for half in (0, 1)]
    for number, half in enumerate(halves, start=1):
        torch.save(half, tmp_path / f"pytorch_optim-0000{number}.bin")
    groups = [{key: value for key, value in state["param_groups"][0].items() if key != "decoupled_weight_decay"}]
    torch.save(groups, tmp_path / "pytorch_optim_group.bin")
    weight_map = {str(key): f"pytorch_optim-0000{key % 2 + 1}.bin" for key in state["state"]}
    index = {"metadata": {"param_groups": "pytorch_optim_group.bin"}, "weight_map": weight_map}
    (tmp_path / "pytorch_optim.bin.index.json").write_text(json.dumps(index))
    torch.save(model.state_dict(), tmp_path / "model.pt", _use_new_zipfile_serialization=False)

    other = Net(seed=1)
    other_optimizer = adamw(other)
    GeneralCheckpointIO().load_model(other, tmp_path / "model.pt")
    GeneralCheckpointIO().load_optimizer(other_optimizer, tmp_path)
    assert_identical(weights(train(other, other_optimizer, "net")), weights(train(model, optimizer, "net")))
    with pytest.raises(ValueError, match="another kind of optimizer"):
        GeneralCheckpointIO().load_optimizer(sgd(other), tmp_path)


def test_strict_loading_names_the_keys_and_changes_nothing(tmp_path):
    state = Net(seed=1).state_dict()
    state["stray"] = state.pop("head.bias")
    torch.save(state, tmp_path / "renamed.pt")
    torch.save(state | {"head.weight": torch.ones(5)}, tmp_path / "misshapen.pt")
    model, io = Net(), GeneralCheckpointIO()
    with pytest.raises(RuntimeError, match=r"renamed\.pt.*Missing: head\.bias\. Unexpected: stray"):
        io.load_model(model, tmp_path / "renamed.pt")
    with pytest.raises(RuntimeError, match=r"head\.weight is \(5,\) in the file and \(1, 5\)"):
        io.load_model(model, tmp_path / "misshapen.pt", strict=False)
    assert_identical(weights(model), weights(Net()))
    io.load_model(model, tmp_path / "renamed.pt", strict=False)
    assert torch.equal(model.head.weight, state["head.weight"])


def test_codes_of_another_format_are_refused(tmp_path):
    GeneralCheckpointIO().save_model(quantize_model(tiny(), nf4(bnb_4bit_quant_type="fp4")), tmp_path / "fp4.pt")
    with pytest.raises(RuntimeError, match=r"nf4_codes.*fp4_codes"):
        GeneralCheckpointIO().load_model(quantize_model(tiny(), nf4()), tmp_path / "fp4.pt")


@pytest.mark.parametrize("use_safetensors", [False, True])
@pytest.mark.parametrize("truncate", [False, True])
def test_a_damaged_file_is_named(use_safetensors, truncate, tmp_path):
    GeneralCheckpointIO().save_model(tiny(), tmp_path, use_safetensors=use_safetensors, **SHARDED)
    (file,) = tmp_path.glob("*-00003.*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:-40] if truncate else content)
    model = tiny(seed=1)
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        GeneralCheckpointIO().load_model(model, tmp_path)
    assert_identical(weights(model), weights(tiny(seed=1)))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(tmp_path):
    torch.save({"state": MakesAFolder(tmp_path / "ran")}, tmp_path / "zipped.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran"), protocol=2))
    model, io = Net(), GeneralCheckpointIO()
    for load, target in (
        (io.load_model, model),
        (io.load_optimizer, sgd(model)),
        (io.load_lr_scheduler, warming_up(sgd(model))),
    ):
        for name in ("zipped.pt", "bare.pt"):
            with pytest.raises(ValueError, match="running code"):
                load(target, tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../outside.bin", "{folder}/outside.bin", "link.bin"])
def test_an_index_cant_point_outside_its_folder(name, tmp_path):
    torch.save(Net().state_dict(), tmp_path / "outside.bin")
    (tmp_path / "save").mkdir()
    (tmp_path / "save/link.bin").symlink_to(tmp_path / "outside.bin")
    index = {"weight_map": dict.fromkeys(Net().state_dict(), name.format(folder=tmp_path))}
    (tmp_path / "save/pytorch_model.bin.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="outside its folder"):
        GeneralCheckpointIO().load_model(Net(), tmp_path / "save")


def test_a_save_replaces_its_own_files_and_no_others(tmp_path):
    io = GeneralCheckpointIO()
    for name in ("notes.txt", "model-00099.safetensors"):
        (tmp_path / name).write_text("mine")
    io.save_model(Net(), tmp_path, shard=True, size_per_shard=1e-4, use_safetensors=True)
    io.save_model(Net(seed=1), tmp_path, shard=True)
    expected = {"notes.txt", "model-00099.safetensors", "pytorch_model-00001.bin", "pytorch_model.bin.index.json"}
    assert {path.name for path in tmp_path.iterdir()} == expected
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(FileExistsError, match="in place of this save"):
        io.save_model(Net(), tmp_path, shard=True)


def die_at_file_operation(number):
    calls = iter(range(number, -1, -1))

    def counted(real):
        return lambda *args, **kwargs: real(*args, **kwargs) if next(calls) else os._exit(1)

    for name in ("replace", "link", "symlink", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))


def killed_saves(folder, kind):
    """Each save dies one file operation later than the one before, until one gets through."""
    io, booster = GeneralCheckpointIO(), Booster()
    models = [
        booster.enable_lora(Net(seed), lora_config=lora(None, r=seed + 1, init_lora_weights=False)) for seed in (0, 1)
    ]
    models = models if kind == "adapter" else [Net(0), Net(1)]

    def save(version):
        if kind == "adapter":
            io.save_lora_as_pretrained(models[version], folder, use_safetensors=bool(version))
        else:
            io.save_model(models[version], folder, shard=True, size_per_shard=(2e-4, 4e-4)[version])

    def stored_version():
        model = booster.enable_lora(Net(), pretrained_dir=folder) if kind == "adapter" else Net(2)
        if kind != "adapter":
            io.load_model(model, folder)
        version = int(torch.equal(trainable(model)[-1], trainable(models[1])[-1]))
        assert_identical(weights(model), weights(models[version]))
        return version

    outcomes, status = [], 1
    while status:
        save(0)
        assert not [path for path in folder.iterdir() if path.is_symlink() or path.is_dir()]
        if (child := os.fork()) == 0:
            die_at_file_operation(len(outcomes))
            save(1)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        outcomes.append(stored_version())
    return outcomes


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_a_killed_save_leaves_the_old_files_or_the_new(kind, tmp_path):
    outcomes = run_ranks(1, killed_saves, tmp_path, kind)[0]
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 and outcomes.count(1) > 5


def peak_growth(action):
    def status(field):
        with open("/proc/self/status") as lines:
            return int(lines.read().split(f"{field}:")[1].split()[0]) * 1024

    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def memory_of_sharded_files(folder):
    booster, model, _ = boosted("fsdp", torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(48))))
    save = peak_growth(lambda: booster.save_model(model, folder, shard=True, size_per_shard=10, use_safetensors=True))
    return save, peak_growth(lambda: booster.load_model(model, folder))


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="reads the kernel's counters")
def test_a_sharded_save_or_load_never_holds_the_model(tmp_path):
    for growth in run_ranks(2, memory_of_sharded_files, tmp_path):
        assert max(growth) < 48 * 4 * 2**20 / 4


def slow_merge(folder, port):
    launch(process_index(), 2, "localhost", port, verbose=False, timeout=4)
    booster, model, _ = boosted("fsdp-qlora", tiny(num_hidden_layers=1))
    booster.save_merged_as_pretrained(model, folder / "quick")

    def slow_at_first(function):
        pauses = iter([5])
        return lambda *args: (time.sleep(next(pauses, 0)), function(*args))[1]

    merge._merged_tensor = slow_at_first(merge._merged_tensor)
    writing.write_file = slow_at_first(writing.write_file)
    booster.save_merged_as_pretrained(model, folder / "slow")


def test_a_merge_may_take_longer_than_the_timeout(tmp_path):
    run_unlaunched(2, slow_merge, tmp_path, free_port())
    assert_identical(*(load_file(tmp_path / name / "model-00001.safetensors") for name in ("slow", "quick")))
