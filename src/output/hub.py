"""Uploading the result."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from src.errors import UserError, first_line, say
from src.files import public_name
from src.options import Options, OutputOptions
from src.output.card import card_for_repository

# A whole model's folder also gets the base's other files, which may be private. So only these files are uploaded.
CONFIG_FILES = r"(adapter_|generation_|reward_|\w*processor_)?config\.json"
WEIGHT_FILES = r".*\.(safetensors|index\.json)"
TOKENIZER_FILES = r"(tokenizer|vocab|merges|added_tokens|special_tokens|tekken).*|.*\.(model|tiktoken)"
TEMPLATE_FILES = r"chat_template.*|.*\.jinja"
LICENCE_FILES = r"(LICENSE|NOTICE).*"
CODE_FILES = r"(modeling|configuration|tokenization|processing)_\w+\.py"
MODEL_FILES = "|".join([CONFIG_FILES, WEIGHT_FILES, TOKENIZER_FILES, TEMPLATE_FILES, LICENCE_FILES, CODE_FILES])


def create_repository(options: OutputOptions) -> str:
    """Creates the repository and returns its full name. Call this before training, so that a bad token fails early."""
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


def content_to_upload(path: Path, output: Path, options: Options) -> Path | bytes:
    """Returns `path` for a file that is uploaded unchanged.

    For the adapter's config and the card, returns the content, with local folders replaced by their names on the Hub.
    """
    if path.name == "adapter_config.json":
        config = json.loads(path.read_text()) | {"base_model_name_or_path": public_name(options.model.base)}
        return json.dumps(config, indent=2).encode()
    if path.name == "README.md":
        card = card_for_repository(path.read_text("utf-8"), output.resolve().name, str(options.output.hub_repo))
        return card.encode()
    return path


def upload(output: Path, names: Sequence[str], options: Options) -> None:
    """Uploads the model, tokenizer and card in one commit. Checkpoints, metrics, rollouts and samples stay here.

    `names` are the result's files, relative to `output`.
    """
    paths = [output / name for name in names if re.fullmatch(MODEL_FILES, name)]
    operations = []
    try:
        for path in (*paths, output / "README.md"):
            content = content_to_upload(path, output, options)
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
