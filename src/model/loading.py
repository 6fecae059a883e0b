"""From a checkpoint to a frozen model, quantized or spread over devices."""

import contextlib
import copy
import re
from typing import Any

import torch
import transformers
from torch import nn

from src.devices import free_memory, gather, is_gpu, process_count
from src.errors import UserError, blame, say
from src.model.experts import ExpertQuantizer
from src.model.sources import Source
from src.options import ModelOptions
from src.patches import import_bitsandbytes, keep_nf4_layout, nf4_quantizer_replaced

# Formats that have no backward pass, unless in kernels from the Hub.
DEQUANTIZED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
LAYER_NUMBER = re.compile(r"\.\d+\.")  # in a weight's name
SHOWN_MISSING = 3
NF4_BYTES = 0.56  # per weight, with its share of the scales
UNQUANTIZED_SHARE = 0.6  # of a GPU's free memory, above which the weights leave too little room to work in
ONE_GPU_SHARE = 0.8  # of a GPU's free memory, above which the weights are spread over several GPUs


def model_class(config: Any) -> Any:
    """Returns the Auto class that loads the checkpoint's whole architecture, including any vision tower.

    Servers load the whole architecture, so the trained weights' names must match it.
    """
    is_text_only = config.get_text_config() is config
    is_causal = is_text_only or "CausalLM" in str(config.architectures)
    if is_causal or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def empty_model(source: Source) -> Any:
    config = copy.deepcopy(source.whole_config)
    with torch.device("meta"), blame(str(source)):
        return model_class(config).from_config(config, trust_remote_code=source.trust_remote_code)


def text_body(model: Any) -> Any:
    """Returns the part that turns tokens into hidden states: no head, and no vision or audio tower."""
    embeddings = model.get_input_embeddings()
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    # `modules` lists a parent before its children, so this is the innermost part that holds the embeddings.
    return [part for part in parts if embeddings in part.modules()][-1]


def text_weights(model: Any) -> dict[str, nn.Parameter]:
    """Returns the weights of the text body and the head, by name. A tied weight is there under both names."""
    own = set(text_body(model).parameters())
    head = model.get_output_embeddings()
    if head is not None:
        own.update(head.parameters())
    return {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight in own}


def quantization_method(config: Any) -> str | None:
    """Returns the quantization in which the checkpoint is stored, or None."""
    if not config.quantization_config:
        return None
    # Old bitsandbytes checkpoints name no method.
    return config.quantization_config.get("quant_method", "bitsandbytes")


def weight_bytes(source: Source, dtype: str, quantize: str) -> float:
    """Estimates the memory that the loaded weights take. Embeddings are never quantized."""
    stored = quantization_method(source.config)
    # --quantize doesn't apply to a quantized checkpoint, which stays quantized unless its format is in DEQUANTIZED.
    is_quantized = (stored not in DEQUANTIZED) if stored else (quantize == "nf4")
    total = 0.0
    for name, weight in empty_model(source).named_parameters():
        if is_quantized and LAYER_NUMBER.search(name):
            total += weight.numel() * NF4_BYTES
        else:
            total += weight.numel() * getattr(torch, dtype).itemsize
    return total


def default_quantize(source: Source, options: ModelOptions, device: torch.device, taken: float = 0.0) -> str:
    """Returns "nf4" if the unquantized model would leave a GPU too little room to work in, or else "none".

    NF4 is a last resort, since it is slower and less exact. `taken` is the bytes that another model will use.
    """
    if not is_gpu(device) or options.shard or options.full_finetune:
        return "none"
    # The process with the least free memory decides, so that all processes load the same model.
    room = UNQUANTIZED_SHARE * min(gather([free_memory(device)])) - taken
    return "nf4" if weight_bytes(source, options.dtype, quantize="none") > room else "none"


def nf4_config(dtype: torch.dtype) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def placement(source: Source, options: ModelOptions, device: torch.device) -> dict[str, Any]:
    """Returns the `device_map` arguments for loading.

    If the model is too large for one GPU, a lone process spreads it over all visible GPUs, but never to the host.
    """
    may_spread = is_gpu(device) and process_count() == 1 and torch.cuda.device_count() > 1
    if may_spread:
        with contextlib.suppress(UserError):  # from `weight_bytes`, if the model can't be built as a language model
            if weight_bytes(source, options.dtype, options.quantize) > ONE_GPU_SHARE * free_memory(device):
                room = {index: free_memory(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
                return {"device_map": "balanced", "max_memory": room}
    return {"device_map": {"": device}}


def devices_of(model: Any) -> set[int | str]:
    """Returns the devices in the model's `hf_device_map`, or an empty set if it has no such map."""
    return set(getattr(model, "hf_device_map", {}).values())


def load_model(
    source: Source,
    options: ModelOptions,
    device: torch.device,
    kind: Any = None,
    *,
    may_lack: tuple[str, ...] = (),
    **extra: Any,
) -> Any:
    """Loads a model, frozen and in evaluation mode. Training leaves the mode alone, so dropout stays off.

    `kind` is a transformers Auto class, by default the checkpoint's. `extra` goes to `from_pretrained`.
    A weight that the files lack is an error, unless the weight's name contains one of `may_lack`.
    """
    dtype = getattr(torch, options.dtype)
    stored = quantization_method(source.config)
    if options.quantize == "nf4" or stored:
        import_bitsandbytes()  # before transformers does: a plain import asks the Hub for a kernel
    if stored in DEQUANTIZED:
        say(f"{source} is stored in {stored}, which can't be trained: holding it in {options.dtype}.")
        extra["quantization_config"] = getattr(transformers, DEQUANTIZED[stored])(dequantize=True)
    elif options.quantize == "nf4" and not stored:
        extra["quantization_config"] = nf4_config(dtype)
    kind = kind or model_class(source.whole_config)
    extra |= source.loading | placement(source, options, device)
    with blame(str(source)), nf4_quantizer_replaced(ExpertQuantizer):
        model, report = kind.from_pretrained(source.name, dtype=dtype, output_loading_info=True, **extra)
    is_offloaded = devices_of(model) & {"cpu", "disk"} and extra["device_map"] == "balanced"
    if is_offloaded:
        raise UserError(f"{source} doesn't fit on the GPUs. Use --quantize nf4, or take more or larger ones.")
    missing = sorted(name for name in report["missing_keys"] if not any(part in name for part in may_lack))
    if kind is transformers.AutoModelForImageTextToText:  # a tower may lack weights, since text never reaches it
        missing = sorted(text_weights(model).keys() & missing)
    if missing:
        raise UserError(
            f"{source}: its files lack {', '.join(missing[:SHOWN_MISSING])}, which would be random. "
            f"Pass a trained {type(model).__name__}."
        )
    keep_nf4_layout(model)
    return model.requires_grad_(False).eval()
