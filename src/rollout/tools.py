"""The user's tools and environment. The environment is a class like those that TRL's `environment_factory` takes."""

import contextlib
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from src.errors import UserError, blame
from src.flags import COUNT, POSITIVE, flag
from src.options import Options
from src.rollout.background import Worker, in_background
from src.rollout.user_code import Definition

NOT_TOOLS = ("reset", "respond", "get_reward")  # of an environment's public methods
TURNS_NEED = "tools environment"  # --max-turns and --tool-timeout need one of these flags


@dataclass(frozen=True)
class ToolOptions:
    """tools and environments"""

    tools: tuple[str, ...] = flag(
        (), "typed and documented functions that the model may call", metavar="FILE:NAME", unless="chat"
    )
    environment: str | None = flag(
        None, "a class with reset(**record), whose other public methods are tools", metavar="FILE:CLASS", unless="chat"
    )
    max_turns: int = flag(8, "turns of the model in an episode, at most", type=COUNT, needs=TURNS_NEED)
    tool_timeout: float = flag(
        60.0, "seconds after which a call's result is an error", type=POSITIVE, free=True, needs=TURNS_NEED
    )


class Instance:
    """An object of the environment class. All its calls are in one thread, as a database connection needs."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.worker = Worker()
        self.has_hung = False
        # `blamed` reports an error as the user's. `chdir` restores the directory, which the user's code may change.
        with definition.code.blamed(definition.label), contextlib.chdir(Path.cwd()):
            self.object = in_background(self.worker.call(definition.callable)).result()

    def has(self, method: str) -> bool:
        return callable(getattr(type(self.object), method, None))

    def tools(self) -> dict[str, Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(type(self.object), inspect.isfunction))
        return {name: getattr(self.object, name) for name in names if name not in NOT_TOOLS and name[0] != "_"}

    async def call(self, method: str, /, *inputs: Any, **named: Any) -> Any:
        """Calls a method in NOT_TOOLS, and returns its result. A failure isn't the model's fault, so it ends the run.

        But once an earlier call has hung, the object may be in any state, so a failure only returns None.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.definition.code.blamed(f"{method} of {self.definition.label}"))
            if self.has_hung:
                stack.enter_context(contextlib.suppress(Exception))
            return await self.worker.call(getattr(self.object, method), *inputs, **named)

    def leave_hung_call(self) -> None:
        """Abandons a call that hangs, and gives later calls a new thread, since a thread can't be stopped."""
        self.worker = Worker()
        self.has_hung = True


class Toolbox:
    """The user's tool functions and their schemas, and a pool of the environment's instances."""

    def __init__(self, options: Options) -> None:
        self.options = options[ToolOptions]
        self.functions: dict[str, Definition] = {}
        self.schemas: list[dict[str, Any]] = []
        for specification in self.options.tools:
            function = Definition.find("--tools", specification, options)
            name = self.add_schema(function.callable, function.label)
            self.functions[name] = function

        self.environment: Definition | None = None
        self.idle: list[Instance] = []  # as in TRL, an instance is made once and reset often
        self.reward_name: str | None = None  # the environment's class name, if it has a get_reward
        if self.options.environment:
            self.environment = Definition.find("--environment", self.options.environment, options)
            self.study(Instance(self.environment))

    @staticmethod
    def of(options: Options) -> "Toolbox | None":
        """Returns the run's toolbox, which is built once, or None without --tools and --environment."""
        if not options[ToolOptions].tools and not options[ToolOptions].environment:
            return None
        if Toolbox not in options.loaded:
            options.loaded[Toolbox] = Toolbox(options)
        return options.loaded[Toolbox]

    def add_schema(self, tool: Callable[..., Any], label: str) -> str:
        """Adds the tool's schema to `schemas`, and returns the tool's name."""
        with blame(label, "A tool needs type hints, and a docstring with an `Args:` section."):
            schema = transformers.utils.get_json_schema(tool)
        name = schema["function"]["name"]
        if name in self.names:
            raise UserError(f"{label}: another tool is called {name} too. Rename one.")
        self.schemas.append(schema)
        return name

    def study(self, instance: Instance) -> None:
        """Checks the environment's first instance, registers its tools and reward, and adds the instance to `idle`."""
        label = instance.definition.label
        if not instance.has("reset"):
            raise UserError(f"{label} needs a method reset(self, **record), which begins an episode.")
        for method in instance.tools().values():
            self.add_schema(method, label)
        if instance.has("get_reward"):
            self.reward_name = type(instance.object).__name__
        self.idle.append(instance)

    @property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    @property
    def schemas_as_json(self) -> str | None:
        return json.dumps(self.schemas) if self.schemas else None

    @property
    def definitions(self) -> list[Definition]:
        return list(filter(None, [*self.functions.values(), self.environment]))

    def lend(self) -> Instance | None:
        """Returns an idle instance of the environment, or else a new instance. Returns None without an environment."""
        if not self.environment:
            return None
        return self.idle.pop() if self.idle else Instance(self.environment)

    def take_back(self, instance: Instance | None) -> None:
        if instance and not instance.has_hung:
            self.idle.append(instance)
