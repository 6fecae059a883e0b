"""The model card, with the code that loads the result and the commands that serve it.

`base` is the base model. Its `commit` is None for a local folder. Its `whole_config` is what transformers loads, and
`config` is the language model's part of that.
"""

import importlib.metadata
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import transformers

from src.data.chat import Chat
from src.data.extensions import CALLS_IN_CONTENT, THOUGHTS_IN_CONTENT
from src.data.messages import message
from src.data.records import is_hub_name
from src.data.template import TRIAL_TOOL
from src.files import public_name
from src.model.adapter_files import vllm_rank_limit
from src.model.loading import DEQUANTIZED, model_class, quantization_method
from src.model.sources import Source
from src.options import ModelOptions, Options
from src.output.report import indented

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # as configs name it

UNSERVED_SETTINGS = ("modules_to_save", "target_parameters", "trainable_token_indices", "use_dora")  # of an adapter
SERVING_HEADING = "\n## Serving\n\n"

PURPOSES = {
    "sft": "to answer as its demonstrations do (SFT)",
    "reward": "to give the better of two answers the higher score (a reward model)",
    "dpo": "to prefer the chosen answers to the rejected ones (DPO)",
    "ppo": "to earn a higher reward (PPO)",
    "grpo": "to earn a higher reward (GRPO)",
    "distill": "to answer as a teacher does (on-policy distillation)",
}
HEADLINE_METRICS = {
    "loss": "loss",
    "kl": "KL, in nats",
    "reward": "reward",
    "accuracy": "share of pairs in the right order",
    "response_length": "tokens a response",
}


class Summary(NamedTuple):
    examples: int  # that were trained on
    steps: int
    verdict: str  # a few sentences on what the run gained
    metrics: Mapping[str, float]  # of the result


def summary_text(options: Options, base_name: str, summary: Summary) -> str:
    """Returns the card's opening: what the model was trained for, the verdict, and a table of held-out figures."""
    is_plain_name = re.fullmatch(r"[\w./-]+", base_name)  # any other could be taken for markup
    base = f"`{base_name}`" if is_plain_name else "its base model"
    what = "A full fine-tune of" if options.model.full_finetune else "A LoRA adapter for"
    purpose = PURPOSES.get(options.recipe.partition("-")[0], "by a recipe of its own")  # "dpo" for "dpo-tpu"
    text = f"{what} {base}, trained {purpose}, in {summary.steps:,} steps on {summary.examples:,} examples.\n\n"
    text += f"{summary.verdict}\n"
    metrics = summary.metrics
    if "eval_count" not in metrics:
        return text
    text += f"\n| on {metrics['eval_count']:,} held-out examples | at the start | trained |\n| --- | --- | --- |\n"
    for name, title in HEADLINE_METRICS.items():
        if f"eval_{name}" in metrics:
            start = metrics.get(f"eval_{name}_start")
            start_cell = "" if start is None else f"{start:.3f}"
            trained = metrics[f"eval_{name}"]
            text += f"| {title} | {start_cell} | {trained:.3f} |\n"
    return text


def loading_code(options: Options, base: Source, chat: Chat, names: tuple[str, str], *, scores: bool) -> str:
    """Returns code that loads the result and prints an answer or, with `scores`, a reward model's score.

    `names` are what `from_pretrained` gets for the base and for the result.
    """
    base_name, result = names
    classifies = scores and type(base.whole_config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    kind = "AutoModelForSequenceClassification" if classifies else model_class(base.whole_config).__name__
    quantization = quantization_code(options.model, base)
    arguments = f'dtype="{options.model.dtype}", device_map="auto"'
    if classifies:
        arguments += ", num_labels=1"
    if options.model.trust_remote_code:
        arguments += ", trust_remote_code=True"
    if quantization.config:
        arguments += f", quantization_config={quantization.config}"

    lines = ["import peft, torch, transformers", *quantization.lines]
    if options.model.full_finetune:
        lines.append(f"model = transformers.{kind}.from_pretrained({result!r}, {arguments})")
    else:
        revision = f", revision={base.commit!r}" if base.commit else ""
        lines.append(f"base = transformers.{kind}.from_pretrained({base_name!r}{revision}, {arguments})")
        if not scores:  # PEFT loads no generation config, and the result's has the stop tokens that were trained
            lines.append(f"base.generation_config = transformers.GenerationConfig.from_pretrained({result!r})")
        elif not classifies:  # transformers has no classifier for this family
            head = f"torch.nn.Linear({base.config.hidden_size}, 1, bias=False, device=base.device, dtype=base.dtype)"
            lines.append(f"base.score = {head}")
        lines.append(f"model = peft.PeftModel.from_pretrained(base, {result!r})")
    lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained({result!r})")
    lines += usage_lines(chat, scores=scores, classifies=classifies)
    return indented("\n".join(lines))


class QuantizationCode(NamedTuple):
    lines: list[str]  # that come before the model is loaded
    config: str  # the expression for its `quantization_config`, if it needs one


def quantization_code(model: ModelOptions, base: Source) -> QuantizationCode:
    """Returns the code that quantizes or dequantizes the base as training did."""
    stored = quantization_method(base.config)
    if stored in DEQUANTIZED:  # FP8 and MXFP4, each with the name of its config class
        return QuantizationCode(lines=[], config=f"transformers.{DEQUANTIZED[stored]}(dequantize=True)")
    if stored or model.quantize != "nf4":
        return QuantizationCode(lines=[], config="")
    lines = []
    if any(getattr(base.config, name, None) for name in EXPERT_COUNTS):
        lines.append("# The experts were in NF4 too. transformers holds them unquantized, which takes far more memory.")
    lines.append(
        'nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
        f'bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="{model.dtype}")'
    )
    return QuantizationCode(lines, config="nf4")


def usage_lines(chat: Chat, *, scores: bool, classifies: bool) -> list[str]:
    """Returns the lines of code that run the loaded model on a greeting.

    With `scores` it is a reward model, and with `classifies` one that was loaded as a sequence classifier.
    """
    turns = [message("user", "Hello!")]
    if scores:
        turns.append(message("assistant", "Hi!"))
    if chat.templated:
        call = f'tokenizer.apply_chat_template({turns}, add_generation_prompt={not scores}, return_tensors="pt")'
    else:
        call = 'tokenizer("Hello!", return_tensors="pt")'
    lines = [f"inputs = {call}.to(model.device)"]
    if classifies:
        lines.append("print(model(**inputs).logits.item())")
    elif scores:
        lines.append("print(base.score(base(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]).item())")
    else:
        lines.append("output = model.generate(**inputs, max_new_tokens=64)")
        lines.append('print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))')
    return lines


class ParserFlags(NamedTuple):
    """The flags with which each server parses the tool calls and thoughts that an extended template has taught."""

    vllm: str = ""
    sglang: str = ""
    llama_cpp: str = ""


def parser_flags(chat: Chat) -> ParserFlags:
    """Picks the flags by which of our Jinja extensions, for tool calls and for thoughts, the saved template holds."""
    template = chat.tokenizer.get_chat_template(tools=[TRIAL_TOOL]) if chat.templated else ""
    vllm = sglang = ""
    if CALLS_IN_CONTENT in template:
        vllm += " --enable-auto-tool-choice --tool-call-parser hermes"
        sglang += " --tool-call-parser hermes"
    if THOUGHTS_IN_CONTENT in template:
        # vLLM's olmo3 parser is preferred, since its qwen3 parser returns an answer without a thought as reasoning.
        # But olmo3 looks up these pieces of "</think>" in the vocabulary. U+0120 is a space in byte-level BPE.
        has_tokens = {"\u0120</", "</", "think", ">"} <= chat.tokenizer.get_vocab().keys()
        vllm += " --reasoning-parser olmo3" if has_tokens else " --reasoning-parser qwen3"
        sglang += " --reasoning-parser qwen3"
    return ParserFlags(vllm, sglang, llama_cpp=" --jinja" if vllm else "")


def whole_model_commands(folder: str, parsers: ParserFlags) -> list[str]:
    return [
        f"vllm serve {folder}{parsers.vllm}",
        f"python -m sglang.launch_server --model-path {folder}{parsers.sglang}",
        f"python convert_hf_to_gguf.py {folder} --outtype bf16 --outfile model.gguf",
        f"llama-server -m model.gguf{parsers.llama_cpp}",
    ]


def adapter_commands(
    output: Path, folder: str, base: str, commit: str | None, rank: int, parsers: ParserFlags
) -> list[str]:
    """Returns the commands that serve an adapter. `folder` is the user's copy of `output`.

    `commit` is the base's revision on the Hub, and `rank` is the LoRA's.
    """
    max_rank = vllm_rank_limit(rank)
    template = template_file = ""
    if (output / "chat_template.jinja").exists():
        template = f" --chat-template {folder}/chat_template.jinja"
        template_file = f" --chat-template-file {folder}/chat_template.jinja"
    pinned = base
    base_folder = base
    download = []
    if commit:  # the repository may get other weights, which the adapter doesn't fit
        pinned = f"{base} --revision {commit}"
        base_folder = "base"
        download.append(f"hf download {pinned} --local-dir {base_folder}")
    return [
        f"vllm serve {pinned} --enable-lora --lora-modules trained={folder} --max-lora-rank {max_rank} "
        f"--generation-config {folder}{template}{parsers.vllm}",
        f"python -m sglang.launch_server --model-path {pinned} --lora-paths trained={folder}{template}{parsers.sglang}",
        *download,
        f"python convert_hf_to_gguf.py {base_folder} --outtype bf16 --outfile base.gguf",
        f"python convert_lora_to_gguf.py {folder} --base {base_folder} --outtype f32 --outfile lora.gguf",
        f"llama-server -m base.gguf --lora lora.gguf{parsers.llama_cpp}{template_file}",
    ]


def download_command(repository: str, folder: str) -> str:
    return shlex.join(["hf", "download", repository, "--local-dir", folder])


def serving_section(output: Path, base: str, commit: str | None, repository: str | None, parsers: ParserFlags) -> str:
    """Returns the card's section with the commands for vLLM, SGLang and llama.cpp.

    `commit` is the base's revision, and `repository` is where on the Hub the result goes, if anywhere.
    """
    name = Path(repository or output.resolve()).name
    folder = shlex.quote(name)
    download = [download_command(repository, name)] if repository else []
    if not (output / "adapter_config.json").exists():
        return serving_text(download + whole_model_commands(folder, parsers))

    config = json.loads((output / "adapter_config.json").read_text())
    if "lm_head" in config["target_modules"] or any(config[key] for key in UNSERVED_SETTINGS):
        note = "\nServers apply only part of such an adapter. Serve the folder that --merge writes.\n"
        return serving_text(whole_model_commands(f"{folder}/merged", parsers)) + note
    stops = json.loads((output / "generation_config.json").read_text())["eos_token_id"]
    note = (
        "\nAsk vLLM for the model `trained`, and SGLang for the base's name followed by `:trained`, with "
        f"`stop_token_ids` {stops}. Any other name gives the base.\n"
    )
    commands = adapter_commands(output, folder, shlex.quote(base), commit, config["r"], parsers)
    return serving_text(download + commands) + note


def serving_text(commands: list[str]) -> str:
    """Returns the heading, and the commands as an indented code block."""
    lines = "\n".join(commands).splitlines()  # a line break inside a quoted name must be indented too
    return SERVING_HEADING + "".join(f"    {line}\n" for line in lines)


def model_card(
    options: Options,
    base: Source,
    chat: Chat,
    output: Path,
    summary: Summary,
    sections: Mapping[str, Mapping[str, Any]],
) -> str:
    """Returns the text of the result's README.md. Each of the `sections` becomes a heading and its values."""
    name = public_name(base.name)  # a local path without its folders
    repository = options.output.hub_repo
    scores = options.recipe == "reward"
    header = huggingface_hub.ModelCardData(
        base_model=name if base.commit else None,
        datasets=list(filter(is_hub_name, options.data.data)) or None,
        library_name="transformers" if options.model.full_finetune else "peft",
        tags=["alignkit", options.recipe],
    )
    text = f"---\n{header.to_yaml()}\n---\n\n# Trained with alignkit ({options.recipe})\n\n"
    text += summary_text(options, name, summary) + "\n## Loading\n\n"
    text += loading_code(options, base, chat, (name, repository or output.resolve().name), scores=scores)
    if not scores:
        text += serving_section(output, name, base.commit, repository, parser_flags(chat))
    data = {"data": [source if is_hub_name(source) else Path(source).name for source in options.data.data]}
    versions = {library: importlib.metadata.version(library) for library in ("torch", "transformers", "peft")}
    for title, values in {"Data": data, **sections, "Versions": versions}.items():
        lines = [f"{key}: {json.dumps(value)}" for key, value in values.items()]
        text += f"\n## {title}\n\n" + indented("\n".join(lines))
    return text


def card_for_repository(card: str, folder: str, repository: str) -> str:
    """Points a card to the Hub, if its run finished without --hub-repo and so it loads and serves the local `folder`.

    The text is changed in place, since the user may have edited the card.
    """
    call = r"from_pretrained\((?:base, )?"  # as in from_pretrained('out') and from_pretrained(base, 'out')
    card, local_loads = re.subn(f"({call}){re.escape(repr(folder))}", rf"\1{repository!r}", card)
    if not local_loads:
        return card
    return card.replace(SERVING_HEADING, serving_text([download_command(repository, folder)]))
