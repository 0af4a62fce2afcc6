"""Renders a conversation as transformers does, and finds the assistant's turns in the text.

A template may trim, move or drop what it is given. So the conversation is rendered a second time,
with marks in it, and the places where they come out are those of the turns.
"""

import bisect
import json
import re
from datetime import datetime
from itertools import count
from os.path import commonprefix
from typing import Any, NoReturn

from . import InputError
from .model import Model

try:
    import jinja2
    import jinja2.sandbox
except ImportError:
    raise InputError("is a conversation, which needs jinja2: pip install jinja2") from None

Message = dict[str, Any]
Span = tuple[int, int]

GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
PRIVATE_USE = 0xF0000


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def as_filter_block(tag: re.Match[str]) -> str:
    return tag[1] + ("endfilter" if tag[2] else "filter enclosed(generation_mark)") + tag[3]


def take_marks(marked: str, mark: str) -> tuple[str, list[tuple[str, int]]]:
    """The text without each MARK LABEL MARK, and each label with its place in that text."""
    pieces = marked.split(mark)
    places, length = [], 0
    for piece, label in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        places.append((label, length))
    return "".join(pieces[::2]), places


class ChatTemplate:
    def __init__(self, source: str, model: Model) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        environment.filters["enclosed"] = lambda text, mark: mark + text + mark
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = datetime.now().strftime
        source, tags = GENERATION_TAG.subn(as_filter_block, source)
        try:
            self.template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"needs the chat template, which is wrong in its line {error.lineno}: {error}"
            ) from None
        self.model = model
        self.has_generation_tags = tags > 0
        self.shows_tool_calls = "tool_calls" in source
        self.delimiters: tuple[str, re.Pattern[str]] | None = None

    def render(self, messages: list[Message], **variables: Any) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return self.template.render(
                {"generation_mark": "", **self.model.special_tokens, **usual, **variables},
                messages=messages,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"is refused by the chat template: {error}") from None

    def answers(self, text: str, messages: list[Message], **variables: Any) -> list[Span]:
        """Where the assistant speaks in `text`, which is what `render` gave."""
        mark = next(chr(code) for code in count(PRIVATE_USE) if chr(code) not in text)
        if self.has_generation_tags:
            marked = self.render(messages, **variables, generation_mark=mark * 2)
            plain, places = take_marks(marked, mark)
            if plain != text:
                raise InputError(
                    "has {% generation %} blocks that the chat template goes on to change"
                )
            edges = [place for _, place in places]
            return list(zip(edges[::2], edges[1::2], strict=True))
        ends = self.content_ends(text, mark, messages, variables)
        places_in_order = sorted(ends.values())
        spans: list[Span] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            after = max(spans[-1][1] if spans else 0, ends.get(index - 1, 0))
            following = bisect.bisect_right(places_in_order, ends.get(index, after))
            before = places_in_order[following] if following < len(ends) else len(text)
            span = self.turn(text, (after, before), message, ends.get(index))
            if span is None:
                raise InputError(
                    f"has an answer, turn {index + 1}, that cannot be found in what the chat "
                    "template makes of it; give a --chat-template with {% generation %} tags"
                )
            spans.append(span)
        return spans

    def content_ends(
        self, text: str, mark: str, messages: list[Message], variables: dict[str, Any]
    ) -> dict[int, int]:
        """By the message's index, for those whose content shows in the text."""

        def with_mark(index: int, message: Message) -> Message:
            content = message["content"]
            if not (words := content.rstrip()):
                return message
            return message | {"content": f"{words}{mark}{index}{mark}{content[len(words) :]}"}

        # A template may look at how a prompt ends, which a mark there would change.
        for only_answers in (False, True):
            marked = [
                message
                if only_answers and message["role"] != "assistant"
                else with_mark(i, message)
                for i, message in enumerate(messages)
            ]
            plain, places = take_marks(self.render(marked, **variables), mark)
            if plain == text:
                return {int(label): place for label, place in places}
        return {}

    def turn(self, text: str, bounds: Span, message: Message, end: int | None) -> Span | None:
        """From after the assistant's header to after its end token. Its content ends at `end`."""
        self.delimiters = self.delimiters or self.find_delimiters()
        header, end_token = self.delimiters
        content = message["content"].rstrip()
        start = None
        for shown in (content.lstrip(), content):
            if end is not None and text.endswith(shown, 0, end):
                start = end - len(shown)
        found = text.find(header, bounds[0], start or end or bounds[1]) if header else -1
        if found >= 0:
            start = found + len(header)
        if start is None:
            return None
        if token := end_token.search(text, start if end is None else end, bounds[1]):
            return start, token.end()
        return None if end is None else (start, end)

    def find_delimiters(self) -> tuple[str, re.Pattern[str]]:
        """What comes before an answer and what ends one, as a short conversation shows."""
        words = [chr(PRIVATE_USE + i) for i in range(4)]
        roles = ["user", "assistant"] * 2
        turns = [{"role": r, "content": word} for r, word in zip(roles, words, strict=True)]
        pieces = re.split("|".join(words), self.render(turns))
        if len(pieces) != len(words) + 1:
            raise InputError('is in a chat template that does not show each turn\'s "content" once')
        opening, to_answer, between, _, closing = pieces

        asked = self.render(turns[:1]).partition(words[0])[2]
        prompted = self.render(turns[:1], add_generation_prompt=True).partition(words[0])[2]
        # A generation prompt may go on to start a thought, which a finished turn does not have.
        header = commonprefix([prompted, to_answer])[len(commonprefix([asked, prompted])) :]

        tokenizer = self.model.tokenizer
        added = tokenizer.get_added_tokens_decoder()

        def tokens_in(text: str) -> list[str]:
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            return [added[i].content for i in ids if i in added and added[i].content.strip()]

        ends = {tokenizer.id_to_token(i) for i in self.model.end_ids} | {*tokens_in(closing)[:1]}
        # Earlier turns may end in another token, unless that is the one that starts the user's.
        ends |= {*tokens_in(between)[:1]} - {*tokens_in(opening)[-1:]}
        pattern = "|".join(re.escape(token) for token in ends if token) or "(?!)"
        return header if header.strip() else to_answer.strip(), re.compile(pattern)
