"""The tasks of the command line, and the settings that each of them reads."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from spd.configs.schema import Config
from spd.engine.bench.run import bench
from spd.engine.planning.plan import require_choice
from spd.engine.requests.text import read_text
from spd.engine.tasks.doctor import doctor
from spd.engine.tasks.generate import generate
from spd.engine.tasks.serve import serve
from spd.engine.tasks.train import train
from spd.stages.errors import InputError

TASKS = {"generate": generate, "serve": serve, "train": train, "bench": bench, "doctor": doctor}
JOB_SETTINGS = ("checkpoint_seconds", "all_turns", "shard", "limit")
# The settings that each task would ignore, and therefore rejects. `doctor` accepts any command line, to check it.
UNREAD = {
    "generate": ("train", "bench", "doctor", "checker", "serve"),
    "serve": ("train", "bench", "doctor", "checker", "prompt", "prompt_file", "input", "output", "chat", *JOB_SETTINGS),
    "train": (
        "bench",
        "doctor",
        "serve",
        "sampling",
        "prompt",
        "prompt_file",
        "report",
        "trace",
        "prompt_field",
        "setting_fields",
        "prompt_template",
        "prompt_template_file",
        "tokenizer",
        "chat_template",
        *JOB_SETTINGS,
    ),
    "bench": ("train", "doctor", "serve", "prompt", "prompt_file", "output", "trace", *JOB_SETTINGS),
    "doctor": (),
}


def run_task(config: Config) -> int:
    """Returns the exit code."""
    require_choice("task", config.task, tuple(TASKS))
    given, defaults = asdict(config), asdict(Config())
    for name in UNREAD[config.task]:
        if given[name] != defaults[name]:
            raise InputError(f"{name} has no effect on task={config.task}. Leave it out, or change the task.")
    for name in ("prompt_field", "setting_fields", "prompt_template", "prompt_template_file"):
        if given[name] not in (None, "") and not config.input:
            raise InputError(f"{name} is about the columns of input=, and there is no input. Leave it out, or add one.")
    for name in ("system_prompt", "prompt_template"):
        if path := given[f"{name}_file"]:
            if given[name] is not None:
                raise InputError(f"Give {name}= or {name}_file=, not both.")
            text = read_text(Path(path).expanduser())
            changes: dict[str, Any] = {name: text.removesuffix("\n").removesuffix("\r"), f"{name}_file": None}
            config = replace(config, **changes)
    return TASKS[config.task](config) or 0
