"""OpenAI's Responses API, without stored state: each request brings the whole conversation."""

import time
from collections.abc import Iterator
from copy import deepcopy
from itertools import count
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

RESPONSES = "/v1/responses"
FIELDS = ("input", "instructions", "max_output_tokens", "tools", "tool_choice", "reasoning", "text", "include")
LABELS = (
    "model", "metadata", "client_metadata", "store", "user", "safety_identifier", "service_tier", "stream_options",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "max_tool_calls",
)  # fmt: skip
STORED = ("previous_response_id", "conversation", "prompt", "background")
# Each of these is accepted only at the value that asks for nothing.
IDLE = {"truncation": "disabled", "top_logprobs": 0}
ECHOED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True, "reasoning": None,
    "temperature": None, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": None,
}  # fmt: skip
TEXT_PARTS = ("input_text", "output_text", "text")
PARTS = {Kind.REASONING: "reasoning_text", Kind.TEXT: "output_text"}


class Responses(Translation):
    def __init__(self, body: Json, model: str, template: str) -> None:
        super().__init__(body, model, template)
        self._response: Json = {
            "id": f"resp_{self.name}", "object": "response", "created_at": int(time.time()), "model": model,
            "status": "in_progress", "error": None, "incomplete_details": None, "usage": None, "store": False,
        }  # fmt: skip
        self._response |= {name: usual if body.get(name) is None else body[name] for name, usual in ECHOED.items()}
        self._items: list[Json] = []
        self._numbers = count()

    def chat_body(self) -> Json:
        body = self.body
        if stored := next(filter(body.get, STORED), None):
            raise InputError(f"{stored} needs stored state, and the server keeps none. Send the whole input each time.")
        chat = self.extensions((*FIELDS, *LABELS, *(name for name in IDLE if body.get(name) == IDLE[name])))
        text, effort = as_object(body, "text"), as_object(body, "reasoning").get("effort")
        if body.get("include") not in (None, [], ["reasoning.encrypted_content"]):
            raise InputError(f"include={body['include']!r:.80} is not supported. Remove it.")
        if text.get("verbosity") not in (None, "medium"):
            raise InputError("text.verbosity is not supported. Remove it, and ask for that in the instructions.")
        if form := as_object(text, "format"):
            chat["response_format"] = {"type": form.get("type"), "json_schema": form}
        chat |= {"messages": self._transcript(), "max_completion_tokens": body.get("max_output_tokens")}
        thinking = self.thinking(False) if effort == "none" else self.thinking(True if effort else None, effort)
        return chat | self._tools() | thinking

    def _transcript(self) -> list[Json]:
        body, transcript = self.body, Transcript()
        if body.get("instructions"):
            transcript.say("system", as_string(body, "instructions"))
        if not body.get("input"):
            raise InputError("input is empty. Give a text, or a list of items.")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else None
        for item in items or as_objects(body, "input"):
            match item.get("type") or "message":
                case "message":
                    transcript.say(as_string(item, "role"), text_of(item, "content", *TEXT_PARTS))
                case "reasoning":
                    summary = text_of(item, "summary", "summary_text")
                    transcript.think(text_of(item, "content", "reasoning_text") or summary)
                case "function_call":
                    transcript.call(*(as_string(item, name) for name in ("call_id", "name", "arguments")))
                case "function_call_output":
                    transcript.result(as_string(item, "call_id"), text_of(item, "output", *TEXT_PARTS))
                case other:
                    raise InputError(f"An item of the type {other!r:.40} is not supported. Send messages and calls.")
        return transcript.messages

    def _tools(self) -> Json:
        tools = as_objects(self.body, "tools")
        if others := [tool.get("type") for tool in tools if tool.get("type") != "function"]:
            raise InputError(f"A tool of the type {others[0]!r:.40} is not supported. Give only functions.")
        fields = {"tools": [function_tool(tool, "parameters") for tool in tools]} if tools else {}
        return fields | {"tool_choice": self.body.get("tool_choice")}

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        yield from (self._event(name, response=self.whole) for name in ("created", "in_progress"))

    def open(self, kind: Kind, call: Json) -> Iterator[Json]:
        if kind is Kind.CALL:
            item = {"type": "function_call", "call_id": call["id"], "name": call["function"]["name"], "arguments": ""}
        elif kind is Kind.REASONING:
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
        prefix = {Kind.CALL: "fc", Kind.REASONING: "rs", Kind.TEXT: "msg"}[kind]
        self._items.append(item := item | {"id": f"{prefix}_{self.name}{len(self._items)}", "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if kind is not Kind.CALL:
            item["content"].append({"type": PARTS[kind], "text": ""} | _lists(kind, "annotations", "logprobs"))
            yield self._of_item("content_part.added", content_index=0, part=item["content"][0])

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        if kind is Kind.CALL:
            self._items[-1]["arguments"] += text
            yield self._of_item("function_call_arguments.delta", delta=text)
        else:
            self._items[-1]["content"][0]["text"] += text
            yield self._of_item(f"{PARTS[kind]}.delta", content_index=0, delta=text, **_lists(kind, "logprobs"))

    def close(self, kind: Kind) -> Iterator[Json]:
        item = self._items[-1]
        item["status"] = "completed"
        if kind is Kind.CALL:
            yield self._of_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            yield self._of_item(f"{PARTS[kind]}.done", content_index=0, text=part["text"], **_lists(kind, "logprobs"))
            yield self._of_item("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def conclude(self, ending: Ending) -> Iterator[Json]:
        counts, is_cut = ending.usage, ending.finish_reason not in ("stop", "tool_calls")
        self._response["status"] = status = "incomplete" if is_cut else "completed"
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        self._response["usage"] = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": counts["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
            "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
        }
        yield self._event(status, response=self.whole)

    def failure(self, error: Json, status: int) -> Json:
        code = "invalid_prompt" if status < 500 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": error["error"]["message"]}}
        return self._event("failed", response=self.whole)

    @property
    def whole(self) -> Json:
        return self._response | {"output": self._items}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | deepcopy(fields)

    def _of_item(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)


def _lists(kind: Kind, *names: str) -> Json:
    """Text must have these fields, even when they are empty."""
    return {name: [] for name in names if kind is Kind.TEXT}
