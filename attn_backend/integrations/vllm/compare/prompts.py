"""Read the user's prompts from a file of JSON lines."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_backend.integrations.vllm.compare import CompareError

_FORMS = {
    "prompt": "a string",
    "prompt_token_ids": "a list of token ids",
    "messages": 'a list of objects whose "role" and "content" are strings',
}


@dataclass(frozen=True)
class Prompt:
    place: str
    """Such as "prompts.jsonl, line 3"."""
    form: str
    content: Any

    def tokens(self, tokenizer: Any, vocabulary: int) -> list[int]:
        tokens = self.content if self.form == "prompt_token_ids" else self._encoded(tokenizer)
        if not tokens:
            raise CompareError(f"{self.place}: the prompt has no tokens")
        if max(tokens) >= vocabulary:
            raise CompareError(
                f"{self.place}: token {max(tokens)} is beyond the model's {vocabulary} tokens"
            )
        return list(tokens)

    def _encoded(self, tokenizer: Any) -> Any:
        if tokenizer is None:
            raise CompareError(
                f'{self.place}: text needs a tokenizer; give "prompt_token_ids", '
                "or drop --skip-tokenizer-init"
            )
        try:
            if self.form == "prompt":
                return tokenizer.encode(self.content)
            return tokenizer.apply_chat_template(
                self.content, add_generation_prompt=True, tokenize=True, return_dict=False
            )
        except Exception as error:  # A chat template is a program, and may raise anything.
            raise CompareError(f"{self.place}: the tokenizer refuses it ({error})") from error


def read(path: Path) -> list[Prompt]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CompareError(f"--prompts must name a file that can be read: {error}") from error
    encoding = json.detect_encoding(data)  # It knows the byte-order marks.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_lines(error.object[: error.start].decode(encoding, "replace")))
        raise CompareError(f"{path}, line {number}: it is not UTF-8; save it as that") from error
    # Files that were joined have a byte-order mark at each seam.
    lines = (line.removeprefix("\ufeff") for line in _lines(text))
    prompts = [
        _parse(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise CompareError(f'{path} holds no prompts; write one {{"prompt": "..."}} on each line')
    return prompts


def _lines(text: str) -> list[str]:
    """`splitlines` would also cut at separators that a JSON string may hold, such as U+2028."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _parse(line: str, place: str) -> Prompt:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise CompareError(
            f"{place}: it is not JSON ({error.msg}, column {error.colno}); "
            'write one {"prompt": "..."} on each line'
        ) from error
    if isinstance(record, str):
        record = {"prompt": record}
    forms = [form for form in _FORMS if isinstance(record, dict) and form in record]
    if len(forms) != 1:
        keys = ", ".join(map(json.dumps, _FORMS))
        raise CompareError(f"{place}: it must be a string, or an object with just one of {keys}")
    (form,) = forms
    if not (record[form] and _has_form(record[form], form)):
        raise CompareError(f'{place}: "{form}" must be {_FORMS[form]}, and not be empty')
    return Prompt(place, form, record[form])


def _has_form(content: object, form: str) -> bool:
    if form == "prompt":
        return isinstance(content, str)
    if not isinstance(content, list):
        return False
    if form == "prompt_token_ids":
        return all(type(token) is int and token >= 0 for token in content)
    return all(
        isinstance(message, dict)
        and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in content
    )
