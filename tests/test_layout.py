"""The source's structure, and the kit as it is copied or installed."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tiny

import common
from tools.build_common import build

MAY_IMPORT = {"": [], "data": [], "model": [], "rollout": ["data", "model"], "training": ["model"]}
MAY_IMPORT |= {"output": ["data", "model"], "recipe": ["data", "model", "rollout", "training", "output"]}
SCRIPTS = sorted(tiny.ROOT.glob("train_*.py"))


def imports_of(path):
    nodes = ast.parse(path.read_text(encoding="utf-8")).body
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return plain + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]


def test_common_is_built_from_the_source():
    is_current = build(tiny.ROOT / "src") == (tiny.ROOT / "common.py").read_text(encoding="utf-8")
    assert is_current, "run python tools/build_common.py"


def test_the_builder_refuses_one_name_in_two_modules():
    Path("a.py").write_text('"""A."""\nLIMIT, other = 1, 2\n')
    Path("b.py").write_text('"""B."""\ndef LIMIT(): ...\n')
    with pytest.raises(SystemExit, match="both define LIMIT"):
        build(Path())


def test_imports_go_one_way_and_are_declared():
    declared = set(re.findall(r"^\w+", (tiny.ROOT / "requirements.txt").read_text().replace("pyyaml", "yaml"), re.M))
    for path in (tiny.ROOT / "src").rglob("*.py"):
        folder = "recipe" if path.stem == "public" else "".join(path.relative_to(tiny.ROOT).parts[1:-1])
        for top, *rest in (name.split(".") for name in imports_of(path)):
            if top == "src":
                assert "".join(rest[:-1]) in ("", folder, *MAY_IMPORT[folder]), path
            else:
                assert top in declared | sys.stdlib_module_names - {"unittest"}, path


def test_the_scripts_import_the_public_names_and_the_docs_list_those():
    imported = set()
    for script in SCRIPTS:
        imports = (node for node in ast.parse(script.read_text()).body if isinstance(node, ast.ImportFrom))
        imported |= {alias.name for node in imports if node.module == "common" for alias in node.names}
    cells = re.findall(r"^\| (`.*?) \|", (tiny.ROOT / "docs/recipes.md").read_text(), re.M)
    assert imported == set(common.__all__) == set(re.findall(r"\w+", " ".join(cells)))


def test_no_test_file_imports_another():
    for path in (tiny.ROOT / "tests").rglob("test_*.py"):
        assert not [name for name in imports_of(path) if name.startswith("test_")], path


def run_all(commands, base, pairs, **options):
    """In one process, since the imports take most of the time."""
    Path("reward.py").write_text("def f(prompts, responses, records): return list(map(len, responses))")
    code = ["import os, runpy, sys"]
    for index, (folder, path) in enumerate(commands):
        flags = ["--base", base, "--data", pairs, "--max-steps", "1", "--output", str(Path(f"out-{index}").resolve())]
        flags += ["--allow-cpu"] * ("tpu" in path.name) + ["--show-samples", "0"] * ("reward" not in path.name)
        flags += ["--reward-function", "reward.py:f", "--max-new-tokens", "2"] * bool(re.search("ppo|grpo", path.name))
        flags += ["--teacher-prompt", "good", "--max-new-tokens", "2"] * ("distill" in path.name)
        code += ["[sys.modules.pop(name) for name in list(sys.modules) if name == 'common' or name[:6] == 'train_']"]
        code += [f"sys.path[0], sys.argv = {str(folder)!r}, {[str(path), *flags]}"]
        code += [
            f"try: runpy.run_path({str(path)!r}, run_name='__main__')",
            "except SystemExit as e: assert not e.code",
        ]
    subprocess.run([sys.executable, "-E", "-c", "\n".join(code)], check=True, **options)
    assert len(list(Path().glob("out-*/adapter_model.safetensors"))) == len(SCRIPTS)


def test_the_files_that_the_readme_names_run_in_an_empty_folder(base, pairs):
    commands = []
    for row in re.findall(r"^\| `train_.*", (tiny.ROOT / "README.md").read_text(encoding="utf-8"), re.M):
        names = re.findall(r"`(\w+\.py)`", row)
        (folder := Path(names[0][:-3]).resolve()).mkdir()
        for name in (*names, "common.py"):
            shutil.copy(tiny.ROOT / name, folder)
        commands.append((folder, folder / names[0]))
    run_all(commands, base, pairs)


def test_the_installed_commands_run(base, pairs):
    Path("clone").mkdir()
    for path in (
        *SCRIPTS,
        *(tiny.ROOT / name for name in ("common.py", "pyproject.toml", "requirements.txt", "README.md")),
    ):
        shutil.copy(path, "clone")
    install = "-m pip install -q --no-deps --no-build-isolation --no-index --target site ./clone"
    subprocess.run([sys.executable, *install.split()], check=True)
    names = tomllib.loads(Path("clone/pyproject.toml").read_text())["project"]["scripts"]
    run_all([(Path("site").resolve(), Path("site/bin", name)) for name in names], base, pairs)
