"""A device that isn't the CPU, for machines with no GPU. It is as strict as CUDA about where tensors are.

Its tensors are plain ones, so the library takes the paths that it takes on a GPU. Their memory is the host's, and the
CPU's kernels compute on it, so code that branches on values runs too. It says nothing about CUDA's own numbers.
A hollow one keeps no values for large tensors, so that it can count the operations of a model of any size.
Installing it can't be undone: do so in a process of its own.
"""

import inspect
import itertools
import math
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.nn.attention import SDPBackend
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from colossal_lite import accelerator, plugins
from colossal_lite.checkpoint_io import slices
from colossal_lite.distributed import mesh, peers
from colossal_lite.interface import precision
from colossal_lite.kernels import checked, cross_entropy, fused_attention
from colossal_lite.quantization import formats
from tools import fake_kernels

NAME, aten = "card", torch.ops.aten
EXTRAS = ("liger_kernel", "triton")
_SET = aten.set_.source_Storage_storage_offset
_COPIES = (aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "sym_", "is_", "_has_", "lift_")
_LARGEST_WITH_VALUES = 1 << 16
_hollow_addresses = itertools.count(1 << 48, 1 << 38)
_NOT_THE_READER = (str(Path(torch.__file__).parent), __file__)


class Stream(nullcontext):
    """Also an event. Everything has finished by the time that it is queued."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, _):
        return lambda *_, **__: self


class _Backend(backend_registration._DummyBackendModule):
    Stream = Event = stream = current_stream = device = Stream

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def set_device(self, *_):
        pass

    synchronize = set_device


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(tensor):
    host = torch.empty(0, dtype=tensor.dtype, device=tensor.untyped_storage().host.device)
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _memory_of(value):
    return getattr(value, "host", value) if isinstance(value, torch.UntypedStorage) else value


def _point_at(tensor, host, known):
    memory = host.untyped_storage()
    storage = known.get(memory._cdata)
    if storage is None or storage.nbytes() != memory.nbytes() or memory.data_ptr() not in (0, storage.data_ptr()):
        address = next(_hollow_addresses) if host.is_meta else memory.data_ptr()
        storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, memory.nbytes())
        storage.host, known[memory._cdata] = memory, storage
    cpu_kernel = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    _SET.redispatch(cpu_kernel, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _layout(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Card(TorchDispatchMode):
    """`reads` counts, by the function that caused it, each time that the host would wait for the device.

    `launches` counts the operations that give the device work, and `host_collectives` those that the host waits in.
    """

    def __init__(self, is_hollow):
        super().__init__()
        self.is_hollow, self.attention, self.host_groups = is_hollow, [], set()
        self.reads, self.launches, self.host_collectives = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # What a subclass such as DTensor does comes back here.
        if any(kind is not FakeTensor and inspect.ismethod(kind.__torch_dispatch__) for kind in types):
            return NotImplemented
        # DTensor works out shapes on fake tensors.
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})
        return self.run(func, *args, **kwargs or {})

    def run(self, func, *args, **kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = kwargs.get("device") and torch.device(kwargs["device"]).type
        if func.namespace == "c10d":
            self._check_collective(func, args, tensors)
        elif target != NAME and not any(map(_is_on_card, tensors)):
            return func(*args, **kwargs)
        elif func is aten.record_stream.default:
            return None
        else:
            self._check_devices(func, args, tensors)
            self._note_read(func, args, kwargs, target)
            copies_to_itself = func is aten.copy_.default and _layout(args[0]) == _layout(args[1])
            if not (func.is_view or func.__name__.startswith(_LAUNCH_NOTHING) or copies_to_itself):
                self.launches[str(func)] += 1
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._compute(func, args, kwargs, tensors, target)

    def _compute(self, func, args, kwargs, tensors, target):
        hosts = {id(tensor): _on_host(tensor) for tensor in tensors if _is_on_card(tensor)}
        cards = {id(hosts.get(id(tensor), tensor)): tensor for tensor in tensors}
        known = {t.untyped_storage().host._cdata: t.untyped_storage() for t in tensors if _is_on_card(t)}
        args, kwargs = tree_map(lambda value: hosts.get(id(value), _memory_of(value)), (args, kwargs))
        kwargs |= {"device": "cpu"} if target == NAME else {}
        kwargs |= {"non_blocking": False} if "non_blocking" in kwargs else {}
        if is_hollow := self.is_hollow and _has_no_values(func, args, hosts.values()):
            outputs = _without_values(func, args, kwargs, target, cards)
        elif func is aten.histc.default:  # CUDA's takes integers too.
            outputs = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        else:
            outputs = func(*args, **kwargs)
        if func.namespace == "c10d" and dist.get_backend() == "fake" and not is_hollow:
            outputs = _mirror(func, args, outputs)
        for tensor in () if is_hollow else filter(_is_on_card, tensors):
            if _layout(tensor) != _layout(hosts[id(tensor)]) and func._schema.is_mutable:
                _point_at(tensor, hosts[id(tensor)], known)

        def place(output):
            if not isinstance(output, torch.Tensor) or id(output) in cards:
                return cards.get(id(output), output)
            if target not in (None, NAME) or (func.namespace == "c10d" and not hosts):
                return output
            with torch.inference_mode(tensors[0].is_inference()) if func.is_view else nullcontext():
                return _point_at(torch._C._acc.create_empty_tensor((0,), output.dtype), output, known)

        return tree_map(place, outputs)

    def _check_devices(self, func, args, tensors):
        may_be_on_host = tree_leaves(args[1]) if func in _INDEXING else []
        for tensor in () if func in _COPIES or not any(map(_is_on_card, tensors)) else tensors:
            is_written = tensor is tensors[0] and func._schema.is_mutable
            if tensor.is_cpu and (tensor.ndim or is_written) and not any(tensor is t for t in may_be_on_host):
                raise RuntimeError(f"{func} got tensors on both the device and the CPU")

    def _check_collective(self, func, args, tensors):
        group = next(dist.ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject))
        is_for_hosts = group.group_name in self.host_groups
        if "barrier" not in func.__name__ and any(_is_on_card(tensor) == is_for_hosts for tensor in tensors):
            raise RuntimeError(f"{func} got a tensor on a device that its group doesn't serve")
        (self.host_collectives if is_for_hosts else self.launches)[str(func)] += 1

    def _note_read(self, func, args, kwargs, target):
        if func is aten._to_copy.default:
            reads = target == "cpu" and not kwargs.get("non_blocking")
        elif func is aten.copy_.default:
            reads = args[0].is_cpu and not any(args[2:])
        elif func in _INDEXING:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)
        if reads:
            frame = sys._getframe()
            # Comprehensions have frames of their own before Python 3.12.
            while frame.f_back and (
                frame.f_code.co_filename.startswith(_NOT_THE_READER) or "<" in frame.f_code.co_name
            ):
                frame = frame.f_back
            self.reads[f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"] += 1

    def attend(self, query, key, value, *args, **kwargs):
        """Notes the heads of queries and keys, and whether cuDNN's kernel was allowed."""
        self.attention.append((query.shape[1], key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        if self.is_hollow:
            return _fused_attention(query, key, value, *args, **kwargs)
        with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):
            return _attention(query, key, value, *args, **kwargs)

    def launch_triton(self, name, run, *args, **kwargs):
        self.launches[f"triton.{name}"] += 1
        with _disable_current_modes(), torch.no_grad():
            if not self.is_hollow:
                run(
                    *(_on_host(v) if _is_on_card(v) else v for v in args),
                    **{k: _on_host(v) if _is_on_card(v) else v for k, v in kwargs.items()},
                )


_attention = torch.nn.functional.scaled_dot_product_attention


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """As CUDA chooses: flash attention unless there is a mask, which has to become a bias."""
    if not _is_on_card(query):
        return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    dtype = torch.get_autocast_dtype(NAME) if torch.is_autocast_enabled(NAME) else query.dtype
    inputs = [tensor.to(dtype) for tensor in (query, key, value)]
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
    bias = attn_mask.to(dtype).expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(*inputs, bias, True, dropout_p, scale=scale)[0]


def _has_no_values(func, args, hosts):
    sizes = [arg for arg in args[:2] if isinstance(arg, list) and all(isinstance(size, int) for size in arg)]
    is_large = not func.is_view and any(math.prod(size) > _LARGEST_WITH_VALUES for size in sizes)
    is_cudas_alone = "scaled_dot_product" in func.__name__
    return is_cudas_alone or any(host.is_meta for host in hosts) or (is_large and func is not aten._unsafe_view.default)


def _without_values(func, args, kwargs, target, cards):
    """What reaches the host is zeros."""
    if torch.Tag.data_dependent_output in func.tags:
        return 0.0
    if target == "cpu":
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
    if func.namespace == "c10d":
        return _finished_collective(func, args)

    def hollow(tensor):
        twin = (
            tensor
            if tensor.is_meta
            else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        )
        cards[id(twin)] = cards.get(id(tensor), tensor)
        twins.append(twin)
        return twin

    twins = cards["twins"] = []
    args, kwargs = tree_map_only(torch.Tensor, hollow, (args, kwargs))
    return func(*args, **kwargs | ({"device": "meta"} if target else {}))


def _finished_collective(func, args):
    (future := torch.futures.Future()).set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(func._schema.returns) > 1 else work


def _mirror(func, args, outputs):
    """In a fake group, every rank has what this one has."""
    name = func.__name__.partition(".")[0]
    if name == "allgather_":
        for output in args[0][0]:
            output.copy_(args[1][0])
    elif name in ("_allgather_base_", "alltoall_base_"):
        args[0].view(-1, args[1].numel()).copy_(args[1].reshape(1, -1).clone())
    elif name == "_reduce_scatter_base_":
        args[0].copy_(args[1].view(-1)[: args[0].numel()].view_as(args[0]))
    elif name == "recv_":
        args[0][0].zero_()
    elif name == "allreduce_":
        # DDP takes the result from the future, where the fake group puts none.
        return _finished_collective(func, args)
    return outputs


def _autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return operator(*(a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in args), **kwargs)


def _set_data(tensor, values):
    """torch lets `.data` move between the CPU and CUDA, but not to a device of our own."""
    if tensor.device == values.device:
        torch._C.TensorBase.data.__set__(tensor, values)
    else:
        torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad))


def install(hollow=False, has_flash=True, without=EXTRAS):
    """From here on the library computes on the fake device. Returns the `Card`.

    It acts as if the packages `without` weren't installed. By default both, as interpreting Triton is slow.
    """
    is_installed = checked.is_installed
    checked.is_installed = lambda package: package not in without and is_installed(package)
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=_Backend())
    card, device = Card(hollow), torch.device(NAME, 0)

    def run_unseen(*args, **kwargs):
        with _disable_current_modes():
            return card.run(*args, **kwargs)

    card.libraries = everything, products = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run_unseen, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention"):
        products.impl(name, partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    # With a kernel of its own, each stays one operation, as on CUDA.
    for name in ("_fused_rms_norm", "silu_backward"):
        products.impl(name, partial(run_unseen, getattr(aten, name).default), "PrivateUse1")
    fake_kernels.register(products)
    if checked.is_installed("triton"):
        fake_kernels.route_triton(card.launch_triton)
    fused_attention._has_flash = lambda _: has_flash
    if hollow:
        checked.CheckedKernel.check = lambda *_: None
    torch._C._set_only_lift_cpu_tensors(True)
    resize, future = torch.UntypedStorage.resize_, torch.futures.Future
    torch.UntypedStorage.resize_ = lambda self, size: self if self.device.type == NAME else resize(self, size)
    torch.futures.Future.__init__ = lambda self, devices=None: super(future, self).__init__([])
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Stream = torch.accelerator.current_stream = Stream
    torch.nn.functional.scaled_dot_product_attention = card.attend

    accelerator.Accelerator.__init__ = lambda self: vars(self).update(name=NAME, communication_backend="gloo")
    accelerator.Accelerator.get_current_device = lambda self: device
    precision.native_dtypes = lambda: [torch.bfloat16, torch.float16, torch.float32]
    plugins.Plugin.supported_devices = lambda self: [NAME]
    for sizes in (formats._PIECE, cross_entropy._CHUNK, cross_entropy._TILE):
        sizes[NAME] = sizes["cuda"]

    new_group = dist.new_group

    def new_group_for_hosts_if_gloo(*args, backend=None, **kwargs):
        group = new_group(*args, backend=backend and dist.get_backend(), **kwargs)
        if backend == "gloo":
            card.host_groups.add(group.group_name)
        return group

    def device_for_objects(group=None):
        return "cpu" if (group or dist.group.WORLD).group_name in card.host_groups else NAME

    dist.distributed_c10d._get_object_coll_device = device_for_objects
    dist.new_group = new_group_for_hosts_if_gloo
    return card.__enter__()


def join_fake_group(ranks):
    """As rank 0. The others answer as mirrors of it, and write nothing to disk."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())

    def keep_fake_group(self, group=None, channel="main"):
        self.group, self._channel, self._gathered = group, channel, {}
        self.rank, self.size = 0, 1 if group is None else group.size()

    peers.Peers.__init__, peers.Peers.roll_call = keep_fake_group, lambda *_: None
    peers.timeout_of = mesh.timeout_of = lambda _: dist.default_pg_timeout
    # A mirror can answer a gather, but not a sum.
    peers._FEW_RANKS = 0
    # The other ranks' slices are missing.
    slices._is_covered = lambda _: True


def packed_row(lengths):
    ids = torch.arange(3, 3 + sum(lengths))[None].to(NAME)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(NAME)
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
