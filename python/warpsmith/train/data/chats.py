"""Writes a chat with the model's template, and finds the assistant's turns in the text."""

import datetime
import os
import re
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from warpsmith.train.data.examples import Chat

#: Where a labelled part of a text starts and ends.
Span = tuple[int, int]

#: For a tokenizer that has no template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
#: Its group is the format, as a quoted string. A template's variables can hold data, but no function of ours.
_DATE_CALL = re.compile(r"""strftime_now\(\s*('[^']*'|"[^"]*")\s*\)""")
_STAND_IN = "\U0010fffd"


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class ChatTemplate:
    def __init__(self, tokenizer: Any, date: str) -> None:
        """A template that writes the date gets `date`, so that a run has the same tokens on any day."""
        self._tokenizer, self._date = tokenizer, datetime.date.fromisoformat(date)
        self.is_own = tokenizer.chat_template not in (None, PLAIN_TEMPLATE)
        self._variables = tokenizer.special_tokens_map
        added = tokenizer.added_tokens_decoder.values()
        specials = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        self.special_token = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "$^")
        self._turn_end = re.compile(rf"\s*(?:{self.special_token.pattern})\s*")

    def _source(self, chat: Chat) -> str:
        source = self._tokenizer.get_chat_template(None, chat.tools) if self.is_own else PLAIN_TEMPLATE
        return _DATE_CALL.sub(lambda call: self._date.strftime(call[1]), source)

    def _render(self, chat: Chat, messages: list[dict[str, Any]], **options: bool) -> tuple[str, Any]:
        try:
            texts, spans = render_jinja_template(
                [messages], chat.tools, chat_template=self._source(chat), **options, **self._variables
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses this chat: {error}") from None
        return texts[0], spans

    def _turn(self, chat: Chat, index: int, text: str) -> Span:
        """What the model would have to write after the prompt for this turn, the end of the turn included."""
        before, after = chat.messages[:index], chat.messages[index + 1 :]
        prompt = self._render(chat, before, add_generation_prompt=True)[0] if before else None
        through = self._render(chat, chat.messages[: index + 1])[0] if after else text
        start = len(prompt) if prompt and text.startswith(prompt) else None
        if start is not None and text.startswith(through):
            return start, len(through)
        # This template writes a turn otherwise when it is the last. So see which text changes with the turn.
        other, _ = self._render(chat, [*before, {"role": "assistant", "content": _STAND_IN}, *after])
        head, found, tail = other.partition(_STAND_IN)
        if not found:
            raise ValueError("the chat template leaves out an assistant's message")
        end = len(text) - shared_start(tail[::-1], text[::-1])
        closing = self._turn_end.match(text, end)
        return shared_start(head, text) if start is None else start, closing.end() if closing else end

    def write(self, chat: Chat) -> tuple[str, list[Span]]:
        """Raises ValueError with the cause."""
        takes_all = len(chat.answers) == sum(message["role"] == "assistant" for message in chat.messages)
        has_marks = takes_all and bool(_GENERATION_MARK.search(self._source(chat)))
        text, marks = self._render(chat, chat.messages, return_assistant_tokens_mask=has_marks)
        for call in (call for message in chat.messages for call in message.get("tool_calls", ())):
            if str(call["function"]["name"]) not in text:
                raise ValueError("the chat template leaves out tool calls; give another with --chat-template")
        return text, marks[0] if has_marks else [self._turn(chat, index, text) for index in chat.answers]
