"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from spd.engine.protocols.translation import (
    Ending,
    Json,
    Kind,
    Transcript,
    Translation,
    as_object,
    as_objects,
    as_string,
    function_tool,
    text_of,
)
from spd.stages.errors import InputError

MESSAGES = "/v1/messages"
FIELDS = (
    "messages", "system", "stop_sequences", "tools", "tool_choice", "thinking", "output_config", "output_format",
    "context_management",
)  # fmt: skip
LABELS = ("model", "metadata", "service_tier", "cache_control", "inference_geo")
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "repetition": "max_tokens"}
ERRORS = {
    400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 405: "invalid_request_error",
    413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error",
}  # fmt: skip
# Claude Code starts its system prompt with a label that differs in every request, and would spoil the cached prefix.
BILLING_LABEL = "x-anthropic-billing-header:"
DELTAS = {Kind.REASONING: ("thinking_delta", "thinking"), Kind.TEXT: ("text_delta", "text")}


def error_body(error: Json, status: int) -> Json:
    return {"type": "error", "error": {"type": ERRORS.get(status, "api_error"), "message": error["error"]["message"]}}


class Messages(Translation):
    def __init__(self, body: Json, model: str, template: str) -> None:
        super().__init__(body, model, template)
        self._message: Json = {"id": f"msg_{self.name}", "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []

    def chat_body(self) -> Json:
        body, chat = self.body, self.extensions((*FIELDS, *LABELS))
        if any(edit.get("keep") != "all" for edit in as_objects(as_object(body, "context_management"), "edits")):
            raise InputError("context_management cannot edit the messages here. Remove it, and shorten them yourself.")
        chat["messages"] = messages = self._transcript()
        if messages[-1]["role"] == "assistant":
            chat["continue_final_message"] = True
        if body.get("stop_sequences"):
            chat["stop"] = body["stop_sequences"]
        output, thinking = as_object(body, "output_config"), as_object(body, "thinking")
        if form := as_object(output, "format") or as_object(body, "output_format"):
            chat["structured_outputs"] = {"json": as_object(form, "schema")}
        if thinking and thinking.get("type") not in ("enabled", "adaptive", "disabled"):
            raise InputError(f"thinking.type must be enabled, adaptive or disabled, not {thinking.get('type')!r:.40}.")
        is_on = thinking["type"] != "disabled" if thinking else None
        return chat | self._tools() | self.thinking(is_on, output.get("effort"), thinking.get("budget_tokens"))

    def _transcript(self) -> list[Json]:
        body, transcript = self.body, Transcript()
        if isinstance(body.get("system"), list):
            blocks = [x for x in as_objects(body, "system") if not str(x.get("text")).startswith(BILLING_LABEL)]
            body = body | {"system": blocks}
        if system := text_of(body, "system", "text"):
            transcript.say("system", system)
        if not (messages := as_objects(body, "messages")):
            raise InputError("messages is empty. Give at least one.")
        for message in messages:
            said, blocks = message, [] if isinstance(message.get("content"), str) else as_objects(message, "content")
            if blocks:
                said = {"content": [block for block in blocks if not _note(transcript, block)]}
            if said.get("content") or not blocks:
                transcript.say(as_string(message, "role"), text_of(said, "content", "text"))
        return transcript.messages or [{"role": "user", "content": ""}]

    def _tools(self) -> Json:
        tools, choice = as_objects(self.body, "tools"), as_object(self.body, "tool_choice")
        if built_in := [tool["type"] for tool in tools if tool.get("type") not in (None, "custom")]:
            raise InputError(f"The built-in tool {built_in[0]!r:.60} is not supported. Give one with an input_schema.")
        fields: Json = {"tools": [function_tool(tool, "input_schema") for tool in tools]} if tools else {}
        if choice.get("type") == "tool":
            fields["tool_choice"] = {"type": "function", "function": {"name": as_string(choice, "name")}}
        elif choice and as_string(choice, "type") not in CHOICES:
            raise InputError(f"tool_choice.type must be auto, any, tool or none, not {choice['type']!r:.40}.")
        elif choice:
            fields["tool_choice"] = CHOICES[choice["type"]]
        return fields | ({"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {})

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        start: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._message | start}

    def open(self, kind: Kind, call: Json) -> Iterator[Json]:
        block: Json = {"type": "text", "text": ""}
        if kind is Kind.REASONING:
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif kind is Kind.CALL:
            block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}
        self._blocks.append(block)
        yield self._event("start", content_block=dict(block))

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        if kind is Kind.CALL:  # A call comes whole.
            self._blocks[-1]["input"] = json.loads(text)
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        else:
            name, field = DELTAS[kind]
            self._blocks[-1][field] += text
            yield self._event("delta", delta={"type": name, field: text})

    def close(self, kind: Kind) -> Iterator[Json]:
        if kind is Kind.REASONING:  # Clients drop reasoning that has no signature. None is ever checked.
            self._blocks[-1]["signature"] = self.name
            yield self._event("delta", delta={"type": "signature_delta", "signature": self.name})
        yield self._event("stop")

    def conclude(self, ending: Ending) -> Iterator[Json]:
        counts, delta = ending.usage, {"stop_reason": STOP_REASONS[ending.finish_reason], "stop_sequence": None}
        if isinstance(ending.stop_reason, str) and ending.finish_reason == "stop":
            delta = {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_reason}
        usage = {
            "input_tokens": counts["prompt_tokens"] - counts["cached_tokens"],
            "cache_read_input_tokens": counts["cached_tokens"],
            "cache_creation_input_tokens": 0,
            "output_tokens": counts["completion_tokens"],
        }
        self._message |= delta | {"usage": usage}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def failure(self, error: Json, status: int) -> Json:
        return error_body(error, status)

    @property
    def whole(self) -> Json:
        return self._message | {"content": self._blocks}

    def _event(self, step: str, **fields: Any) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1} | fields


def _note(transcript: Transcript, block: Json) -> bool:
    """Adds the block if it is reasoning, a call or a result, and returns whether it was."""
    match block.get("type"):
        case "thinking":
            transcript.think(as_string(block, "thinking"))
        case "tool_use":
            transcript.call(as_string(block, "id"), as_string(block, "name"), as_object(block, "input"))
        case "tool_result":
            transcript.result(as_string(block, "tool_use_id"), text_of(block, "content", "text"))
        case _:
            return False
    return True
