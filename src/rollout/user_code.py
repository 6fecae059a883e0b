"""Loading and running a user's Python. Whatever that code does, it must not disturb the run."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from src.errors import Stopped, UserError
from src.options import Options

OWN_MODULE = __name__  # `common`, once generated. Users' code often has a module of that name too
LOADED = contextlib.ExitStack()  # undoes what loading the latest run's code did to sys.modules and sys.path


class UserCode:
    """A user's file or importable module. It runs with a separate working directory and a separate module `common`."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.file = Path(location).resolve() if Path(location).is_file() else None
        self.directory = os.getcwd()
        self.their_common: types.ModuleType | None = None
        self.module: types.ModuleType | None = None

    @property
    def exists(self) -> bool:
        if self.file:
            return True
        names = self.location.split(".")
        is_module_name = all(name.isidentifier() for name in names) and names[-1] != "py"
        if not is_module_name:
            return False
        return bool(importlib.util.find_spec(names[0]) or beside(Path(), names[0]))

    @functools.cached_property
    def has_own_common(self) -> bool:
        """Whether another module with our module's name, `common`, lies beside the user's file."""
        theirs = beside(self.file.parent, OWN_MODULE) if self.file else []
        return any(not path.samefile(__file__) for path in theirs)

    def load(self) -> types.ModuleType:
        """Loads the code as a real module, so that other processes can find its functions. Call this in `running`."""
        if self.module:
            return self.module
        folder = str(self.file.parent) if self.file else os.getcwd()
        sys.path.append(folder)  # the code may import other files of this folder
        LOADED.callback(leave_search_path, folder)
        importlib.invalidate_caches()
        if not self.file:
            self.module = importlib.import_module(self.location)
            return self.module

        name = module_name(self.file)
        self.module = types.ModuleType(name)
        self.module.__file__ = str(self.file)
        sys.modules[name] = self.module
        LOADED.callback(sys.modules.pop, name, None)
        # The file is compiled from its source, since cached bytecode misses an edit within the same second.
        exec(compile(self.file.read_bytes(), self.file, "exec", dont_inherit=True), vars(self.module))
        return self.module

    def find(self, name: str, label: str) -> Any:
        """Returns a function or a class of the code. `label` names the function or class in messages."""
        if not self.exists:
            raise UserError(f"{label}: no such file or module. Write it as FILE:NAME, such as mine.py:{name}.")
        with self.blamed(label), self.running():
            found = getattr(self.load(), name, None)
        if not callable(found):
            raise UserError(f"{label}: {self.location} defines no function or class {name}.")
        return found

    @property
    def source_file(self) -> Path | None:
        if self.module and self.module.__file__:
            return Path(self.module.__file__)
        return self.file

    def source(self) -> bytes:
        return self.source_file.read_bytes() if self.source_file else b""

    @contextlib.contextmanager
    def blamed(self, label: str, remark: Callable[[BaseException], str] = lambda _: "") -> Iterator[None]:
        """Reports a failure inside the block as the user's, with the failing line. `remark(error)` is appended."""
        try:
            yield
        except (torch.OutOfMemoryError, Stopped):
            raise
        except (Exception, SystemExit) as error:
            raise UserError(f"{label} failed with {self.describe(error)}{remark(error)}") from error

    def is_users(self, filename: str) -> bool:
        """Whether the file is in the folder of the user's code, and is neither ours nor in a .venv there."""
        if filename == __file__:
            return False
        if not self.source_file:
            return True
        file, folder = Path(filename), self.source_file.parent
        return file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts

    def describe(self, error: BaseException) -> str:
        """Returns the error's type and message, with the innermost line of the user's code in the traceback."""
        text = f"{type(error).__name__}: {error}"
        user_lines = [line for line in traceback.extract_tb(error.__traceback__) if self.is_users(line.filename)]
        if not user_lines:
            return text
        innermost = user_lines[-1]
        return f"{text} at line {innermost.lineno} of {Path(innermost.filename).name}:\n    {innermost.line}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Runs the block with the user's working directory and the user's `common`, and then restores ours."""
        with contextlib.chdir(self.directory), self.with_their_common():
            try:
                yield
            finally:
                # The code's next call starts in the directory where this call ended, if that directory still exists.
                with contextlib.suppress(FileNotFoundError):
                    self.directory = os.getcwd()

    @contextlib.contextmanager
    def with_their_common(self) -> Iterator[None]:
        """Makes `import common` give the user's module of that name inside the block, if there is such a module."""
        if not self.file or not self.has_own_common:
            yield
            return
        folder = str(self.file.parent)
        ours = sys.modules.pop(OWN_MODULE)
        if self.their_common:
            sys.modules[OWN_MODULE] = self.their_common
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            self.their_common = sys.modules.get(OWN_MODULE)
            sys.modules[OWN_MODULE] = ours
            sys.path.remove(folder)


def user_code_at(location: str, options: Options) -> UserCode:
    """Returns the code at a location. A command loads each location once, so that its functions share their state."""
    if UserCode not in options.loaded:  # `options.loaded` is a cache that lasts for one command
        LOADED.close()  # unloads the code of an earlier command in this process, as in a notebook
        options.loaded[UserCode] = {}
    return options.loaded[UserCode].setdefault(location, UserCode(location))


class Definition(NamedTuple):
    """A function or a class of the user's."""

    label: str
    name: str
    code: UserCode
    callable: Callable[..., Any]

    @staticmethod
    def find(flag: str, specification: str, options: Options) -> "Definition":
        """Loads what a flag's FILE:NAME names."""
        location, _, name = specification.rpartition(":")
        code = user_code_at(location, options)
        label = f"{flag} {specification}"
        return Definition(label, name, code, code.find(name, label))


def leave_search_path(folder: str) -> None:
    """Removes the folder's last entry from sys.path. An earlier entry is not ours."""
    indices = [index for index, entry in enumerate(sys.path) if entry == folder]
    if indices:
        del sys.path[indices[-1]]


def beside(folder: Path, name: str) -> list[Path]:
    """The module or package of that name in the folder."""
    return [path for path in (folder / f"{name}.py", folder / name) if path.exists()]


def module_name(file: Path) -> str:
    """Returns the file's name for sys.modules, chosen so that a user's json.py, say, doesn't hide the real module.

    The name is the file's stem if importing the stem gives this file. Otherwise it is made from the file's whole path.
    """
    name = file.stem
    origin = None
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    elif name.isidentifier():
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    if origin and Path(origin).resolve() == file:
        return name
    return "reward" + re.sub(r"\W", "_", str(file))
