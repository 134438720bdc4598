"""Prepares the command line for Hydra, whose grammar would change or refuse ordinary text."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from spd.configs.schema import Config
from spd.stages.errors import near_miss

_DEFAULTS = asdict(Config())
KEYS = [
    "setup",
    *_DEFAULTS,
    *(f"{group}.{key}" for group, keys in _DEFAULTS.items() if isinstance(keys, dict) for key in keys),
]
LITERAL_KEYS = (
    "prompt", "system_prompt", "chat_template", "prompt_field", "prompt_template", "serve.api_key",
    *(f"sampling.{key}" for key in ("guided_regex", "guided_grammar", "guided_whitespace_pattern")),
)  # fmt: skip
# These take Hydra's own syntax too, which has no quotes round its keys.
JSON_KEYS = tuple(
    f"sampling.{key}"
    for key in (
        "response_format", "structured_outputs", "guided_json", "logit_bias", "tools", "tool_choice",
        "repetition_detection",
    )
)  # fmt: skip
PATH_KEYS = (
    "model",
    "input",
    "output",
    "report",
    "trace",
    "prompt_file",
    "system_prompt_file",
    "prompt_template_file",
    "tokenizer",
    "adapter",
    "speculation.head",
    "speculation.learn",
    "speculation.model",
)
FLAGS_WITH_VALUE = (
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-path",
    "-cp",
    "--config-name",
    "-cn",
    "--config-dir",
    "-cd",
    "--info",
    "-i",
)
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


class UsageError(ValueError):
    pass


@dataclass
class CommandLine:
    arguments: list[str] = field(default_factory=list)  # the arguments that are passed to Hydra
    literals: dict[str, Any] = field(default_factory=dict)  # settings that bypass Hydra's parser
    multirun: bool = False
    own_configs: bool = False  # the user's folder may hold config groups that we do not know

    @classmethod
    def parse(cls, argv: list[str]) -> "CommandLine":
        line = cls(multirun=bool({"-m", "--multirun"} & set(argv)))
        line.own_configs = any(
            argument.startswith(("--config-dir", "-cd", "--config-path", "-cp")) for argument in argv
        )
        flags, overrides, rest = [], [], iter(argv)
        for argument in rest:
            if argument.startswith("-"):
                default = "all" if argument in ("--info", "-i") else "job"
                flags += [argument, next(rest, default)] if argument in FLAGS_WITH_VALUE else [argument]
            else:
                overrides += line._override(argument)
        line.arguments = flags + overrides  # Hydra needs the overrides to be contiguous
        return line

    def _entry(self, key: str, name: str, text: str) -> list[str]:
        value: Any = _unquoted(text)
        if name not in ("regex", "grammar", "whitespace_pattern"):
            with suppress(HydraException):
                value = OverridesParser.create().parse_override(f"key={text}").value()
        self.literals[key] = self.literals.get(key, {}) | {name: value}
        return []

    def _override(self, argument: str) -> list[str]:
        key, equals, value = argument.lstrip("+").partition("=")
        if (outer := key.rpartition(".")[0]) in JSON_KEYS and equals:  # such as sampling.structured_outputs.regex
            return self._entry(outer, key.rpartition(".")[2], value)
        if key in KEYS or key.startswith("chat_template_kwargs."):
            argument = argument.lstrip("+")
        elif equals and not key.startswith(("hydra", "~")) and ("." in key or not self.own_configs):
            # Hydra would suggest a `+`, and then add a key that nothing reads.
            meant = near_miss(key, KEYS) or next((known for known in KEYS if known.endswith(f".{key}")), None)
            raise UsageError(
                f"{key} is not a setting. " + (f"Did you mean {meant}?" if meant else "--help lists them.")
            )
        if key in LITERAL_KEYS and equals:
            self.literals[key] = _unquoted(value)
            return []
        if key in JSON_KEYS:
            with suppress(ValueError):
                self.literals[key] = json.loads(value)
                return []
        if key.startswith("chat_template_kwargs"):
            argument = f"++{argument}"  # `++` lets Hydra add a key that the config does not have
        try:
            override = OverridesParser.create().parse_override(argument)
            if self.multirun or not override.is_sweep_override():
                return [argument]
        except HydraException:
            pass
        if key in (*PATH_KEYS, "sampling.stop") and equals and not value.startswith(("[", "'", '"')):
            return [f"{key}='" + value.replace("'", "\\'") + "'"]
        raise UsageError(
            f"Hydra cannot read the argument {argument!r}. Settings are written key=value. Text with commas or "
            "other signs needs quotes inside the shell's, as in \"sampling.stop=['###','<|end|>']\". A prompt "
            "needs the shell's quotes, as in prompt='Hello, world', or can come from prompt_file=. "
            "To try several values, add --multirun."
        )


def _unquoted(value: str) -> str:
    """Takes off the inner quotes that Hydra users write, if they enclose the whole text."""
    match = re.fullmatch(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""", value, re.DOTALL)
    return match[2].replace(f"\\{match[1]}", match[1]) if match else value


def unescaped(text: str) -> str:
    """Expands backslash escapes, because a shell offers no handy way to type a newline into a stop string."""
    return re.sub(r"\\([ntr\\])", lambda match: ESCAPES[match[1]], text)
