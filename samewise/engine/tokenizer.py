"""Text to token ids, chats to text, and token ids to bytes."""

import inspect
import os
import re
import sys
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from samewise.args import ServerArgs
from samewise.contracts.errors import ConfigError, RequestError

_REPLACEMENT = "\ufffd"


class Rendered(str):
    """A chat template's output. It has its special tokens written out, so none may be added."""


class Tokenizer:
    def __init__(self, args: ServerArgs) -> None:
        import transformers  # slow, so not before the scheduler has started

        # AutoTokenizer keeps only the vocabulary of tokenizer.json and splits text as the named
        # class does. That loses steps that the model was trained with, such as SmolLM2's digits.
        has_file = Path(args.tokenizer_path, "tokenizer.json").is_file()
        loader: Any = transformers.TokenizersBackend if has_file else transformers.AutoTokenizer
        try:
            self._templates = loader.from_pretrained(
                args.tokenizer_path, trust_remote_code=args.trust_remote_code
            )
            self._backend = self._templates.backend_tokenizer
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise ConfigError(
                f"cannot load a tokenizer from {args.tokenizer_path}: {error}. "
                "Pass --tokenizer-path, or --skip-tokenizer-init to work in token ids."
            ) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        if args.chat_template:
            self._templates.chat_template = _read_template(args.chat_template)
        added = self._backend.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.eos_token_id: int | None = self._templates.eos_token_id
        self.token_bytes = cache(self._token_bytes)
        # As variables, these would reach transformers instead, and one replaces the template.
        arguments = inspect.signature(self._templates.apply_chat_template).parameters
        self._reserved = arguments.keys() - {"documents"}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt holds a lone surrogate, which is not text") from None
        # Unlike `encode`, this releases the interpreter lock, so streams keep flowing.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def split_markup(self, text: str) -> list[str | int]:
        """The text in order, with the id of each <marker> or [MARKER] that is one added token."""
        pieces = re.split(r"(<[^<>]+>|\[[^\[\]]+])", text)
        return [self._added_ids.get(p, p) if i % 2 else p for i, p in enumerate(pieces) if p]

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._backend.get_vocab()))

    def template_mentions(self, word: str) -> bool:
        return word in str(self._templates.chat_template)  # one template, or a dict of them

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        tools: list[dict[str, Any]] | None = None,
        continue_final_message: bool = False,
    ) -> Rendered:
        if not self._templates.chat_template:
            raise RequestError("this model has no chat template; start with --chat-template")
        if names := ", ".join(sorted(self._reserved & variables.keys())):
            raise RequestError(f"chat_template_kwargs cannot set {names}", "chat_template_kwargs")
        try:
            text = self._templates.apply_chat_template(  # which runs it in Jinja's sandbox
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not continue_final_message,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(f"the chat template failed: {error}", "messages") from None
        return Rendered(text)

    def _token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        piece, alone = self._backend.id_to_token(token), self.decode([token])
        if _REPLACEMENT not in alone or _REPLACEMENT in piece:
            # A decoder may strip the space that opens a text, so read the token in second place.
            return self.decode([token, token])[len(alone) :].encode()
        if piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        return bytes(_byte_of_character()[character] for character in piece)


def import_transformers_without_torch() -> None:
    """Saves a second and 200 MB. Only for a process of our own: it can then load no model."""
    if "torch" in sys.modules:
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers

        transformers.is_torch_available()  # it remembers the answer
    finally:
        del sys.modules["torch"]


@cache
def _byte_of_character() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"--chat-template must name a Jinja file: {error}") from None
