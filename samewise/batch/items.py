"""One line of a job, and its result. A result depends on the line and the settings alone."""

import hashlib
import json
import logging
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from samewise.args import ServerArgs
from samewise.args.server_args import FIELDS
from samewise.contracts.errors import EngineDeadError, SamewiseError
from samewise.engine import Frontend, limits
from samewise.engine.openai import answer, describe_error

logger = logging.getLogger(__name__)

NULL = Raw(b"null")


class Item(Struct, frozen=True):
    text: str
    repeated: bool = False  # an earlier line has the same custom_id


class Result(Struct, frozen=True):
    id: str
    custom_id: str | None
    response: Raw = NULL
    error: Raw = NULL


class _Request(Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"


def custom_id_of(text: str) -> str | None:
    """Leniently, so that a line with a NaN or a stray byte is refused under its own name."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"custom_id": str() | int() as name}:
                return str(name).encode(errors="replace").decode()
    return None


class Job:
    def __init__(self, args: ServerArgs) -> None:
        self._seed = args.random_seed or 0
        fields = [field for field in FIELDS.values() if field.option.section.changes_answers]
        # Without the defaults, so that a new flag leaves the ids of earlier jobs as they are.
        self._settings = msgspec.json.encode(
            {f.name: value for f in fields if (value := getattr(args, f.name)) != f.default}
        )

    def id_of(self, item: Item) -> str:
        """Names the line and the settings, so that a result shows which job it belongs to."""
        try:  # however the line was spaced or escaped
            line = msgspec.json.encode(msgspec.json.decode(item.text), order="sorted")
        except (msgspec.DecodeError, ValueError, RecursionError):
            line = item.text.encode(errors="surrogatepass")
        digest = hashlib.sha256(self._settings + bytes([item.repeated]) + line)
        return f"batch_req_{digest.hexdigest()[:24]}"

    async def answer(self, frontend: Frontend, item: Item) -> Result:
        """Raises only if the engine has died, which is no fault of the line's."""
        name = self.id_of(item)
        try:
            request = _parse(item)
        except ValueError as error:
            return Result(name, custom_id_of(item.text), error=_error("invalid_line", str(error)))
        custom_id, body = str(request.custom_id), request.body
        if body.get("seed") is None and body.get("sampling_seed") is None:
            digest = hashlib.sha256(f"{self._seed}:{custom_id}".encode()).digest()
            body["seed"] = int.from_bytes(digest[:6])  # exact in any reader's doubles
        status, failure = 200, NULL
        try:
            reply = await answer(frontend, request.url, body | {"rid": name})
            # The clock and the state of the cache would make two runs differ.
            reply["created"] = 0
            del reply["usage"]["prompt_tokens_details"]
        except EngineDeadError:
            raise
        except Exception as error:
            if not isinstance(error, SamewiseError):
                logger.exception("The request %s failed", name)
                error = SamewiseError("internal error; the log has its cause")
            status, reply = describe_error(error)
            failure = _error(reply["error"]["type"], reply["error"]["message"])
        response = {"status_code": status, "request_id": name, "body": reply}
        return Result(name, custom_id, Raw(msgspec.json.encode(response)), failure)


def _parse(item: Item) -> _Request:
    if item.repeated:
        raise ValueError("an earlier line has this custom_id")
    if len(item.text) > limits.BODY_BYTES:
        raise ValueError(f"the line is longer than {limits.BODY_BYTES} characters")
    try:
        return msgspec.json.decode(item.text, type=_Request)
    except UnicodeError:
        raise ValueError("the line is not UTF-8; save the file in that encoding") from None
    except RecursionError:
        raise ValueError("the line is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"the line is not a batch request: {error}") from None


def _error(code: str, message: str) -> Raw:
    return Raw(msgspec.json.encode({"code": code, "message": message}))
