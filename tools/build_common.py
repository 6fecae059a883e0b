"""Join the modules of src/ into common.py, in import order.

python tools/build_common.py
"""

import ast
import functools
import graphlib
import runpy
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
HEADER = '''"""What the training scripts share. Nothing here runs by itself.

Generated from src/ by tools/build_common.py: edit there. docs/architecture.md is the map.
"""
'''
IMPORTS = """
import gc

gc.disable()  # collections during these imports free little, and take a tenth of a run's start
{}gc.enable()
"""
WIDTH = 120
RELEASED = "RELEASED_SCRIPTS: list[str] ="


def defined_names(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from (part.id for part in ast.walk(target) if isinstance(part, ast.Name))


def script_hashes(root: Path) -> list[str]:
    script_hash = runpy.run_path(str(ROOT / "src/recipe/scripts.py"))["script_hash"]
    return [script_hash(path.read_text(encoding="utf-8")) for path in sorted(root.glob("train_*.py"))]


def build(source: Path) -> str:
    paths = {".".join(["src", *path.relative_to(source).with_suffix("").parts]): path for path in source.rglob("*.py")}
    owners: dict[str, str] = {}
    needs: dict[str, list[str]] = {}
    sections: dict[str, str] = {}
    imports: dict[str, set[str]] = defaultdict(set)  # "from typing import" to its names, "import os" to none
    for module, path in sorted(paths.items()):
        text = path.read_text(encoding="utf-8")
        tree, needs[module] = ast.parse(text), []
        for name in defined_names(tree):
            if owners.setdefault(name, module) != module:
                raise SystemExit(f"{owners[name]} and {module} both define {name}. Rename one.")
        heading = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in heading:
            if isinstance(node, ast.Import):
                imports[ast.unparse(node)] = set()
            elif node.module in paths:
                needs[module].append(node.module)
            else:
                imports[f"from {node.module} import"] |= set(map(ast.unparse, node.names))
        title = f"# ---- {module.replace('.', '/')}.py ".ljust(WIDTH, "-")
        summary = "".join(f"# {line}".rstrip() + "\n" for line in (ast.get_docstring(tree) or "").splitlines())
        body = "\n".join(text.split("\n")[[tree.body[0], *heading][-1].end_lineno :])
        sections[module] = f"{title}\n{summary}{body}"

    def is_library(statement: str) -> bool:
        return statement.split()[1].partition(".")[0] not in sys.stdlib_module_names

    imports.pop("import gc", None)
    ordered = sorted(imports, key=lambda statement: (is_library(statement), statement.startswith("from"), statement))
    lines = "".join(f"{statement} {', '.join(sorted(imports[statement]))}".rstrip() + "\n" for statement in ordered)
    graphlib.TopologicalSorter(needs).prepare()  # refuses a cycle

    @functools.cache
    def after_its_imports(module: str) -> list[str]:
        return [*(earlier for needed in needs[module] for earlier in after_its_imports(needed)), module]

    by_depth = sorted(needs, key=lambda module: (module == "src.public", module.count(".")))
    order = dict.fromkeys(module for last in by_depth for module in after_its_imports(last))
    joined = "\n\n".join([HEADER + IMPORTS.format(lines), *map(sections.__getitem__, order)])
    return joined.replace(f"{RELEASED} []", f"{RELEASED} {script_hashes(source.parent)}")


if __name__ == "__main__":
    (ROOT / "common.py").write_text(build(ROOT / "src"), encoding="utf-8")
