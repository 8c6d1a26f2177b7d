"""A request's settings, checked the same way on every interface."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from samewise.contracts.errors import RequestError
from samewise.contracts.plan import MAX_TOP_LOGPROBS
from samewise.engine import grammar, limits

_Item = TypeVar("_Item")
# Stops at the first bad item, so that a long list cannot make millions of errors.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
DraftTokens = Annotated[int, Field(ge=0, le=limits.DRAFT_TOKENS)]
Name = Annotated[str, Field(max_length=limits.NAME_LENGTH)]
TokenIds = Items[int]
Texts = Annotated[Items[str], Field(max_length=limits.SEQUENCES)]
TokenIdLists = Annotated[Items[TokenIds], Field(max_length=limits.SEQUENCES)]
_Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Source = Annotated[str, Field(max_length=limits.GRAMMAR_LENGTH)]


class Fields(BaseModel):
    """Null means unset. An unknown field is refused, since it might have changed the answer."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change an answer
    NEUTRAL: ClassVar[dict[str, Any]] = {}  # unimplemented ones, with the value that asks nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > limits.FIELDS:  # each unknown one would cost an error of its own
            raise ValueError(f"an object may have at most {limits.FIELDS} fields")
        return {
            name: value
            for name, value in data.items()
            if value is not None
            and name not in cls.IGNORED
            and not (name in cls.NEUTRAL and value == cls.NEUTRAL[name])
        }


class SamplingParams(Fields):
    IGNORED = frozenset({"spaces_between_special_tokens"})

    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    n: int = Field(1, ge=1, le=limits.CHOICES)
    sampling_seed: Seed | None = Field(None, validation_alias=AliasChoices("seed", "sampling_seed"))

    # Unset, these five take the model's defaults.
    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, _Bias] = Field(default_factory=dict)

    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.STOPS)] = []
    stop_token_ids: TokenIds = Field([], max_length=limits.STOP_TOKEN_IDS)
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True

    json_schema: _Source | dict[str, Any] | None = None
    regex: _Source | None = None
    choice: Annotated[Items[_Source], Field(min_length=1)] | None = None
    ebnf: _Source | None = Field(None, validation_alias=AliasChoices("ebnf", "grammar"))

    speculative_num_draft_tokens: DraftTokens | None = None
    cache_salt: Name | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=1)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        """Pydantic would check every entry before it counted them."""
        if isinstance(biases, dict) and len(biases) > limits.LOGIT_BIASES:
            raise ValueError(f"at most {limits.LOGIT_BIASES} entries")
        return biases

    @cached_property
    def constraint(self) -> str | None:
        """The constraint on the output, as a checked Lark grammar. This can take seconds."""
        given = [name for name in grammar.CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"give only one of {' and '.join(given)}", given[1])
        return grammar.constraint_grammar(given[0], getattr(self, given[0])) if given else None


_Model = TypeVar("_Model", bound=BaseModel)


def parse(model: type[_Model], data: Any) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid_field(error.errors()) from None


def invalid_field(problems: Sequence[Mapping[str, Any]]) -> RequestError:
    """Pydantic's findings as one error. It never quotes the input, which may be a prompt."""
    # A union fails once for each member. The member that got furthest is the one that was meant.
    problem = max(problems, key=lambda p: (len(p["loc"]), not p["type"].endswith("_type")))
    path = [
        str(step).encode(errors="replace").decode()
        for step in problem["loc"]
        if "[" not in str(step) and step not in ("str", "constrained-str", "int")
    ]
    field = ".".join(path)[: limits.NAME_LENGTH]
    if problem["type"] == "extra_forbidden":
        return RequestError(f"{field} is not supported", field)
    reason = problem["msg"].removeprefix("Value error, ")
    return RequestError(f"{field or 'request'}: {reason}", field or None)
