"""Turns a record of any kind into a document: its text, and the part of that which is answers."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import InputError
from .files import Record, Text, read_json
from .model import Model, read_template

if TYPE_CHECKING:
    from .chat import ChatTemplate, Message

TEMPLATE = "### Instruction:\n{instruction}\n\n### Response:\n"
TEMPLATE_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
# In place of a --template's text: the model's chat template.
CHAT = "chat"
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}


class Document(NamedTuple):
    text: str
    # Ranges of characters. None where nothing is a prompt.
    answers: list[tuple[int, int]] | None = None
    # Whether it gets the tokenizer's start token, and its end token. A chat template has its own.
    add_start: bool = True
    add_end: bool = True
    continues: bool = False
    # Whether the answers are those of {% generation %} tags.
    tagged: bool = False


def whole_characters(text: str) -> str:
    """JSON can hold half a surrogate pair."""
    return text.encode(errors="replace").decode()


def content_of(content: Any) -> str | None:
    if content is None or isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError("has a turn whose content is not text")
    return "".join(part["text"] for part in parts)


def message_of(turn: Any) -> "Message":
    """Of OpenAI's form or ShareGPT's."""
    if not isinstance(turn, dict):
        raise InputError('has a turn that is not an object with "role" and "content"')
    # Parquet gives every turn the fields of all.
    message = {name: value for name, value in turn.items() if value is not None}
    role = message.pop("from", None) if "role" not in message else message["role"]
    content = content_of(
        message.pop("value", None) if "content" not in message else turn["content"]
    )
    if role == "function_call":
        calls = read_json(content or "", "has a function_call that")
        message["tool_calls"] = [
            {"type": "function", "function": call}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
        role, content = "assistant", ""
    if str(role).lower() not in ROLES:
        raise InputError(f"has a turn whose role is {role!r}, not system, user, assistant or tool")
    if content is None and not message.get("tool_calls"):
        raise InputError(f'has a turn without "content", only {list(message)}')
    return message | {"role": ROLES[str(role).lower()], "content": content or ""}


class Fields:
    """A record's fields, and which of them have not been asked for."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise InputError("is not a JSON object")
        self.all = {name: value for name, value in fields.items() if value is not None}
        self.unused = {name for name, value in self.all.items() if value not in ("", [])}

    def name_among(self, *names: str) -> str | None:
        return next((name for name in names if name in self.all), None)

    def get(self, name: str) -> Any:
        self.unused.discard(name)
        return self.all.get(name)

    def text(self, *names: str) -> str:
        value = self.get(self.name_among(*names) or names[0])
        if not isinstance(value, str):
            raise InputError(f'needs text under "{names[0]}"')
        return value

    def structure(self, name: str) -> Any:
        """Tables hold lists and objects as JSON."""
        value = self.get(name) or None
        return read_json(value, f'has a "{name}" that') if isinstance(value, str) else value

    def turns(self, name: str) -> list["Message"]:
        turns = self.structure(name)
        if isinstance(turns, dict) and all(isinstance(part, list) for part in turns.values()):
            turns = [
                dict(zip(turns, row, strict=False)) for row in zip(*turns.values(), strict=False)
            ]
        if not isinstance(turns, list) or not turns:
            raise InputError(f'needs a list of turns under "{name}"')
        return [message_of(turn) for turn in turns]


class Formatter:
    def __init__(self, model: Model, template: str | None, chat_file: Path | None) -> None:
        self.model = model
        self.template = template
        self.chat_file = chat_file
        self.chats: dict[bool, ChatTemplate] = {}
        self.unused_fields: set[str] = set()
        self.used_template = False

    def document(self, source: Record | Text, find_answers: bool) -> Document:
        if isinstance(source, Text):
            return Document(source.text, None, source.first, source.last, not source.first)
        try:
            fields = Fields(source.fields)
            document = self.of_fields(fields, find_answers)
        except InputError as error:
            raise InputError(f"{source.where} {error}") from None
        self.unused_fields |= fields.unused
        return document._replace(text=whole_characters(document.text))

    def of_fields(self, fields: Fields, find_answers: bool) -> Document:
        if name := fields.name_among("messages", "conversations", "conversation"):
            return self.of_chat(fields, fields.turns(name), find_answers)
        if isinstance(fields.all.get("prompt"), list):
            earlier = [turn | {"weight": 0} for turn in fields.turns("prompt")]
            return self.of_chat(fields, earlier + fields.turns("completion"), find_answers)
        extra = ""
        if "instruction" in fields.all:
            question, answer = fields.text("instruction"), fields.text("output", "response")
            if fields.all.get("input") or fields.all.get("context"):
                extra = fields.text("input" if fields.all.get("input") else "context")
            template = self.template or (TEMPLATE_WITH_INPUT if extra else TEMPLATE)
        elif "prompt" in fields.all:
            question, answer = fields.text("prompt"), fields.text("completion", "response")
            template = self.template or "{instruction}"
        elif "text" in fields.all:
            return Document(fields.text("text"))
        else:
            raise InputError(
                'has no "messages", "conversations", "instruction", "prompt" or "text", only '
                f"{list(fields.all)}"
            )
        self.used_template = True
        if extra and "{input}" not in template:
            question += "\n\n" + extra
        if template == CHAT:
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            return self.of_chat(fields, turns, find_answers)
        values = {"instruction": question, "prompt": question, "input": extra}
        prompt = re.sub(r"\{(instruction|prompt|input)\}", lambda name: values[name[1]], template)
        text = prompt + answer
        return Document(text, [(len(prompt), len(text))] if prompt else None)

    def of_chat(self, fields: Fields, turns: list["Message"], find_answers: bool) -> Document:
        if turns[0]["role"] != "system" and fields.all.get("system"):
            turns.insert(0, {"role": "system", "content": fields.text("system")})
        variables = fields.structure("chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise InputError('needs an object under "chat_template_kwargs"')
        variables = {name: value for name, value in variables.items() if value is not None}
        for name in ("tools", "documents"):
            if value := fields.structure(name):
                variables[name] = value
        chat = self.chat("tools" in variables)
        if not chat.shows_tool_calls and any(turn.get("tool_calls") for turn in turns):
            raise InputError("has tool calls, which the chat template would leave out")
        text = chat.render(turns, **variables)
        answers = chat.answers(text, turns, **variables) if find_answers else []
        counts = [turn.get("weight") != 0 for turn in turns if turn["role"] == "assistant"]
        if answers and not all(counts):
            if len(counts) != len(answers):
                raise InputError("leaves out turns that {% generation %} does not mark one by one")
            answers = [span for span, counted in zip(answers, counts, strict=True) if counted]
        return Document(text, answers, False, False, tagged=chat.has_generation_tags)

    def chat(self, has_tools: bool) -> "ChatTemplate":
        if has_tools not in self.chats:
            from .chat import ChatTemplate  # Only conversations need jinja2.

            sources = {"default": read_template(self.chat_file)} if self.chat_file else {}
            sources = sources or self.model.chat_templates()
            source = (has_tools and sources.get("tool_use")) or sources.get("default")
            if not source:
                raise InputError(
                    f"is a conversation, and {self.model.folder} has no chat template; take the "
                    "model's instruction-tuned version, or give --chat-template FILE"
                )
            self.chats[has_tools] = ChatTemplate(source, self.model)
        return self.chats[has_tools]
