"""Uploading the result."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from src.errors import UserError, first_line, say
from src.files import public_name
from src.options import Options, OutputOptions

# A whole model is written with all side files of its base, whose folder may hold the user's own.
MODEL_FILES = (
    r"(adapter_|generation_|reward_|\w*processor_)?config\.json|.*\.(safetensors|index\.json|jinja|model|tiktoken)"
)
MODEL_FILES += r"|(tokenizer|vocab|merges|added_tokens|special_tokens|tekken|chat_template|LICENSE|NOTICE).*"
MODEL_FILES += r"|(modeling|configuration|tokenization|processing)_\w+\.py"


def create_repository(options: OutputOptions) -> str:
    """Before training, so that a bad token costs nothing. Returns its full name."""
    api = huggingface_hub.HfApi()
    try:
        name = api.create_repo(str(options.hub_repo), private=not options.hub_public, exist_ok=True).repo_id
        api.auth_check(name, write=True)
        is_private = api.model_info(name).private
    except Exception as error:
        raise UserError(
            f"--hub-repo {options.hub_repo}: {first_line(error)} Set HF_TOKEN to a token that may write there."
        ) from error
    if not is_private and not options.hub_public:
        raise UserError(f"--hub-repo {name} exists and is public. Pass --hub-public, or name another.")
    return name


def upload(output: Path, names: Sequence[str], options: Options) -> None:
    """The model, the tokenizer and the card, in one commit. Checkpoints, metrics, rollouts and samples stay here."""
    paths = [output / name for name in names if re.fullmatch(MODEL_FILES, name)]
    operations = []
    try:
        for path in (*paths, output / "README.md"):
            content: Any = path
            if path.name == "adapter_config.json":
                config = json.loads(path.read_text()) | {"base_model_name_or_path": public_name(options.model.base)}
                content = json.dumps(config, indent=2).encode()
            elif path.name == "README.md":  # of a run that finished without --hub-repo, it loads the folder
                loading = rf"(from_pretrained\((?:base, )?){re.escape(repr(output.resolve().name))}"
                content = re.sub(loading, rf"\1{options.output.hub_repo!r}", path.read_text("utf-8")).encode()
            operations.append(huggingface_hub.CommitOperationAdd(path.relative_to(output).as_posix(), content))
        huggingface_hub.HfApi().create_commit(
            str(options.output.hub_repo), operations, commit_message="Add the trained model"
        )
    except Exception as error:
        raise SystemExit(
            f"error: the upload failed: {first_line(error)}\nThe result is safe in {output}. "
            f"This retries the upload without training again:\n    {options.command}"
        ) from error
    say(f"Uploaded to {options.output.hub_repo}.")
