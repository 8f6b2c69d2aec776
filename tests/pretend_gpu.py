"""A pretend GPU, so that the CUDA paths run in CI.

Tensors stay on the CPU with their real values, and a mark on their storage says that they are on the GPU. Python code
sees `cuda` as their device, so sslnb and torch take their CUDA branches. It raises where CUDA or NCCL would:

- tensors of both devices in one call, a GPU tensor as a NumPy array, a generator of the other device;
- an operator with no CUDA kernel, or with no repeatable one when that is demanded;
- CUDA in a forked process, and a tensor that is on the CPU or not contiguous in an NCCL collective.

It also counts operators, uploads and host waits. It does not model the order of streams, CUDA's rounding, its autocast
lists or its memory. The marks are seen only in the thread that started pretending. Tests use it through `gpus.py`.
"""

import os
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPUS, MEMORY = 8, 80 << 30
MAY_MIX_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}
# The host needs these operators' values, or the size of their result.
WAITING = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_linalg_check_errors",
    "_linalg_eigh",
}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave", "_linalg_svd"}
UNREPEATABLE = ("upsample_bicubic2d", "upsample_bilinear2d_aa", "adaptive_avg_pool2d", "adaptive_max_pool2d")
UNREPEATABLE += ("grid_sampler",)


@dataclass
class Counts:
    "Operators by name, and uploads and host waits by the line of sslnb that caused them."

    operators: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


def calling_line():
    for frame, line in traceback.walk_stack(None):
        if "/sslnb/" in frame.f_code.co_filename:
            return f"{frame.f_code.co_filename.rpartition('/sslnb/')[2]}:{line}"
    return "outside sslnb"


def is_kernel(operator):
    "Whether a GPU would have anything to do for `operator`."
    name = operator.overloadpacket.__name__
    return not (operator.is_view or operator.namespace == "profiler" or "empty" in name or name == "_unsafe_view")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_marked(tensor, mark="on_gpu"):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), mark, False)


def marked(result, mark="on_gpu"):
    for tensor in tensors_in(result):
        if tensor.layout == torch.strided:
            setattr(tensor.untyped_storage(), mark, True)
    return result


class PretendGpu:
    "The state that the two modes below share."

    def __init__(self):
        self.index, self.pid, self.counts = 0, os.getpid(), Counts()
        self.in_gpu_call = self.in_backward = False
        self.nccl_groups = set()

    def wait(self, why):
        self.counts.waits[f"{calling_line()} {why}"] += 1

    def call(self, function, args, keywords):
        "Call `function` as one that runs on the GPU and leaves its results there."
        if os.getpid() != self.pid:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        was, self.in_gpu_call = self.in_gpu_call, True
        try:
            return marked(function(*args, **keywords))
        finally:
            self.in_gpu_call = was


class Placement(TorchFunctionMode):
    "Sees each call as Python makes it, and decides which device its result is on."

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("device", "_parse_to", "backward", "grad"):
            return function(*args, **keywords)
        if name in ("to", "cpu", "cuda"):
            return self.move(name, args, keywords)
        if name == "pin_memory":
            if is_marked(args[0]):
                raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
            return marked(args[0].clone(), "pinned")
        tensors = tensors_in(args, keywords)
        on_gpu = any(map(is_marked, tensors))
        if name == "copy_" and isinstance(args[1], Tensor) and is_marked(args[0]) != is_marked(args[1]):
            self.count_copy(args[1], keywords.get("non_blocking", False) or any(args[2:]))
            return function(*args, **keywords)
        if getattr(function, "__module__", "") == dist.all_reduce.__module__:
            self.check_collective(tensors, keywords.get("group"))
        if on_gpu:
            self.check_arguments(name, args, tensors)
        if keywords.get("device") is not None:
            on_gpu = torch.device(keywords["device"]).type == "cuda"
            if on_gpu:
                keywords["device"] = "cpu"
            if name in ("tensor", "as_tensor", "new_tensor") and on_gpu != any(map(is_marked, tensors)):
                made = function(*args, **keywords).clone()
                self.count_copy(tensors[0] if tensors else made, non_blocking=False)
                return marked(made) if on_gpu else made
        generator = keywords.get("generator")
        if generator is not None and getattr(generator, "on_gpu", False) != on_gpu:
            raise RuntimeError(f"{name}: the generator is for another device")
        return self.gpu.call(function, args, keywords) if on_gpu else function(*args, **keywords)

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and is_marked(tensor):
            return {"device": torch.device("cuda", self.gpu.index), "is_cuda": True, "is_cpu": False}[name]
        return getter(tensor)

    def move(self, name, args, keywords):
        tensor, copy = args[0], keywords.pop("copy", False)
        if name == "to":
            target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args[1:], **keywords)
        else:
            target, dtype, non_blocking, layout = torch.device(name), None, keywords.get("non_blocking", False), None
        if args[1:] and isinstance(args[1], Tensor):
            to_gpu = is_marked(args[1])
        else:
            to_gpu = is_marked(tensor) if target is None else target.type == "cuda"
        options = {"dtype": dtype, "memory_format": layout, "copy": copy}
        if target is not None and target.type == "meta":
            return tensor.to(target, **options)
        if to_gpu != is_marked(tensor):
            self.count_copy(tensor, non_blocking)
            options["copy"] = True
        return self.gpu.call(Tensor.to, [tensor], options) if to_gpu else tensor.to(**options)

    def count_copy(self, source, non_blocking):
        "A copy between the devices makes the host wait, unless it is told not to and the host's side is pinned."
        if not is_marked(source):
            self.gpu.counts.uploads[calling_line()] += 1
        if not (non_blocking and (is_marked(source) or is_marked(source, "pinned"))):
            self.gpu.wait("copy")

    def check_arguments(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "tolist":
            self.gpu.wait(name)
        on_cpu = [tensor for tensor in tensors if tensor.ndim and not is_marked(tensor)]  # a scalar goes anywhere
        if name in INDEXING:
            if not is_marked(args[0]) and (name != "__setitem__" or any(map(is_marked, tensors_in(args[1])))):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            arrays = [
                torch.as_tensor(part) for part in index if isinstance(part, list) or type(part).__name__ == "ndarray"
            ]
            for tensor in on_cpu + arrays:
                self.count_copy(tensor, non_blocking=False)
        elif on_cpu and name not in MAY_MIX_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda and cpu")

    def check_collective(self, tensors, group):
        if (group or dist.group.WORLD) not in self.gpu.nccl_groups:
            if any(map(is_marked, tensors)):
                self.gpu.wait("gloo")
        elif not all(map(is_marked, tensors)):
            raise RuntimeError("No backend type associated with device type cpu")
        elif not all(torch._prims_common.is_non_overlapping_and_dense_or_false(tensor) for tensor in tensors):
            raise ValueError("Tensors must be contiguous")


class Kernels(TorchDispatchMode):
    "Sees each operator that a call or a backward pass comes down to."

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        with torch._C.DisableTorchFunction():
            is_gradient = self.gpu.in_backward and any(map(is_marked, tensors_in(args)))
            if (self.gpu.in_gpu_call or is_gradient) and is_kernel(operator):
                self.launch(operator, args)
            result = CUDA_ONLY.get(operator.overloadpacket.__name__, operator)(*args, **(keywords or {}))
            return marked(result) if is_gradient else result

    def launch(self, operator, args):
        name = operator.overloadpacket.__name__
        has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CUDA")
        # A CPU build of torch has no CUDA kernel at all. Attention picks its CPU kernel below the modes.
        if torch.version.cuda and not has_kernel and "_for_cpu" not in name:
            raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'CUDA' backend")
        is_unrepeatable = "backward" in name and any(part in name for part in UNREPEATABLE)
        if is_unrepeatable and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} does not have a deterministic implementation")
        self.gpu.counts.operators[name] += 1
        by_mask = name.startswith("index") and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if name in WAITING or by_mask:
            self.gpu.wait(name)


class Stream:
    "A stream, and an event on it. Everything is done at once, so only the host's waits are worth noting."

    def __init__(self, gpu):
        self.gpu = gpu

    def record_event(self):
        return self

    def wait_event(self, event):
        pass

    def synchronize(self):
        self.gpu.wait("synchronize")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"


def cuda_functions(gpu):
    "What stands in for the functions of `torch.cuda`."
    answers = {
        "is_available": True,
        "device_count": GPUS,
        "get_device_capability": (9, 0),
        "get_device_name": "pretend GPU",
        "mem_get_info": (MEMORY, MEMORY),
        "is_current_stream_capturing": False,
        "stream": nullcontext(),
        "Stream": Stream(gpu),
        "current_stream": Stream(gpu),
    }
    answers |= dict.fromkeys(["max_memory_allocated", "memory_allocated", "memory_reserved"], 0)
    answers |= dict.fromkeys(["reset_peak_memory_stats", "empty_cache", "get_rng_state", "set_rng_state"])
    functions = {name: lambda *args, answer=answer, **keywords: answer for name, answer in answers.items()}
    return functions | {
        "current_device": lambda: gpu.index,
        "set_device": lambda device: setattr(gpu, "index", torch.device(device).index),
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "manual_seed": torch.default_generator.manual_seed,  # the values are drawn on the CPU
    }


def torch_patches(gpu):
    "Autocast, the backward pass and the optimisers' grouping work below the modes, on the tensors' true device."
    start_autocast, run_backward = torch.autocast.__init__, torch.autograd._engine_run_backward
    group_tensors = torch._C._group_tensors_by_device_and_dtype

    def autocast(self, device_type, *args, **keywords):
        start_autocast(self, "cpu", *args, **keywords)

    def backward(outputs, gradients, *args, **keywords):
        for output, gradient in zip(outputs, gradients, strict=True):
            if isinstance(output, Tensor) and is_marked(output):
                marked(gradient)
        with patch.object(gpu, "in_backward", True), Placement(gpu):
            return run_backward(outputs, gradients, *args, **keywords)

    def grouped(lists, with_indices=False):
        groups = group_tensors(lists, with_indices)
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups.items()}

    def record_stream(tensor, stream):
        assert tensor.is_cuda, "record_stream needs a tensor on the GPU"

    return [
        patch.object(torch.autocast, "__init__", autocast),
        patch.object(torch.autograd, "_engine_run_backward", backward),
        patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        patch.object(Tensor, "record_stream", record_stream),
        patch.object(torch, "Generator", Generator),
        patch.object(torch.accelerator, "current_accelerator", lambda *args, **keywords: None),
        # `checkpoint` compares the tensors of its two passes, and sees those of the first below the modes.
        patch.dict(torch.utils.checkpoint._allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)),
    ]


def nccl_patches(gpu):
    "gloo does NCCL's work, and the groups that asked for NCCL are remembered."
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init(backend, **keywords):
        init_process_group("gloo", **keywords)
        if backend == "nccl":
            gpu.nccl_groups.add(dist.group.WORLD)

    def new(*args, backend=None, **keywords):
        group = new_group(*args, backend="gloo", **keywords)
        if (backend or get_backend()) == "nccl":
            gpu.nccl_groups.add(group)
        return group

    def get_backend(group=None):
        return "nccl" if (group or dist.group.WORLD) in gpu.nccl_groups else "gloo"

    return [
        patch.multiple(dist, init_process_group=init, new_group=new, get_backend=get_backend),
        patch.object(dist.distributed_c10d, "new_group", new),
    ]


def batch_norm_kernels():
    "The five kernels of synchronised batch norm, which torch has only for CUDA, from their formulas."

    def spread(values, x):
        return values.view(-1, *[1] * (x.ndim - 2))

    def others(x):
        return [0, *range(2, x.ndim)]

    def stats(x, eps):
        variance, mean = torch.var_mean(x.float(), others(x), correction=0)
        return mean, (variance + eps).rsqrt()

    def gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
        shares = counts[:, None] / counts.sum()
        mean = (shares * means).sum(0)
        variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def elemt(x, weight, bias, mean, inverse_std, eps):
        return ((x - spread(mean, x)) * spread(inverse_std * weight, x) + spread(bias, x)).to(x.dtype)

    def backward_reduce(g, x, mean, inverse_std, *wanted):
        sum_g, sum_g_centred = g.float().sum(others(x)), (g * (x - spread(mean, x))).sum(others(x))
        return sum_g, sum_g_centred, sum_g_centred * inverse_std, sum_g.clone()

    def backward_elemt(g, x, mean, inverse_std, weight, sum_g, sum_g_centred, counts):
        slope = inverse_std**2 * sum_g_centred / counts.sum()
        rest = g - spread(sum_g / counts.sum(), x) - (x - spread(mean, x)) * spread(slope, x)
        return (rest * spread(inverse_std * weight, x)).to(x.dtype)

    kernels = [stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt]
    return {f"batch_norm_{kernel.__name__}": kernel for kernel in kernels}


CUDA_ONLY = batch_norm_kernels()
active = []


@contextmanager
def pretending():
    "Give this thread a pretend GPU for the length of the block."
    if active:
        yield active[0]
        return
    # These look for a GPU when they are imported, and would remember the answer.
    import timm  # noqa: F401
    import torch._dynamo

    gpu = PretendGpu()
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda_functions(gpu)))
        for context in (*torch_patches(gpu), *nccl_patches(gpu), Placement(gpu), Kernels(gpu)):
            stack.enter_context(context)
        active.append(gpu)
        stack.callback(active.clear)
        yield gpu
