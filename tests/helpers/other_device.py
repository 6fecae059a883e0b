"""Runs scripts on a device of our own, whose tensors hold CPU values and refuse to meet tensors of the host.

python other_device.py '[["train_dpo", ["--base", ...]], ...]'
"""

import importlib
import json
import sys

import pytest
import stand_ins
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import common

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("remote")
torch.autograd.set_multithreading_enabled(False)
torch.remote.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE = torch.device("remote", 0)
KEY = "PrivateUse1"
TRANSFERS = (aten.copy_.default, aten._to_copy.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values = values
        return tensor

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.values = other.values

    def tolist(self):
        return self.values.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, _, inputs=(), options=None):
        return run_op(op, inputs, options or {})


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, _, inputs=(), options=None):
        return run_op(op, inputs, options or {})


def run_op(op, inputs, options):
    checked = (inputs[0], inputs[2:]) if op in TAKE_HOST_INDICES else (inputs, options)
    tensors = [leaf for leaf in tree_leaves(checked) if isinstance(leaf, torch.Tensor)]
    is_remote = any(isinstance(tensor, Remote) for tensor in tree_leaves((inputs, options)))
    if is_remote and op not in TRANSFERS:
        assert all(isinstance(tensor, Remote) or not tensor.ndim for tensor in tensors), f"{op} mixes devices"
    if options.get("device") is not None:
        is_remote = options["device"].type == DEVICE.type
        options = options | ({"device": torch.device("cpu")} if is_remote else {})
        options |= {"copy": True} if op is aten.to.dtype_layout else {}
    wrappers = {id(tensor.values): tensor for tensor in tensors if isinstance(tensor, Remote)}
    plain_inputs, plain_options = tree_map_only(Remote, lambda tensor: tensor.values, (inputs, options))
    if op is aten.histc.default:  # which takes integers on a GPU only
        plain_inputs = (plain_inputs[0].float(), *plain_inputs[1:])
    result = op(*plain_inputs, **plain_options)
    if op is aten.copy_.default:
        return inputs[0]
    if op._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda values: wrappers.get(id(values), values), result)
    return tree_map_only(torch.Tensor, Remote, result) if is_remote else result


LIBRARY = torch.library.Library("aten", "IMPL")  # for other threads, and calls that no mode sees
LIBRARY.impl("empty_strided", lambda *sizes, dtype, **_: Remote(torch.empty_strided(*sizes, dtype=dtype)), KEY)
LIBRARY.impl("_copy_from", lambda source, target, *_: run_op(aten.copy_.default, (target, source), {}), KEY)


def remote_nf4_weights(patch):
    """bitsandbytes makes its weights a subclass of whatever tensor it is given, which a wrapper can't be."""
    common.import_bitsandbytes()
    plain = importlib.import_module("bitsandbytes").nn.Params4bit
    remote, make = type("Params4bit", (Remote, plain), {"to": plain.to}), plain.__new__

    def new(cls, data=None, *inputs, **options):
        if not isinstance(data, Remote):
            return make(cls, data, *inputs, **options)
        weight = Remote.__new__(remote, data.values)
        vars(weight).update(vars(make(cls, data.values, *inputs, **options)), _is_param=True)
        return weight

    patch.setattr(plain, "__new__", new)


def run_scripts(commands):
    with pytest.MonkeyPatch.context() as patch, stand_ins.gpu(patch), Factories():
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
        remote_nf4_weights(patch)
        patch.setattr(common, "pick_hardware", lambda: common.Hardware(DEVICE, "another device"))
        for script, flags in commands:
            importlib.import_module(script).main(flags)


if __name__ == "__main__":
    run_scripts(json.loads(sys.argv[1]))
