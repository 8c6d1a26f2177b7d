"""The override stage: pure rules declare values, and this module arbitrates between them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from samewise.args.context import ModelConfig
from samewise.args.fields import flag, spelled
from samewise.args.server_args import FIELDS, ServerArgs
from samewise.contracts.errors import ConfigError
from samewise.contracts.platform import Platform


@dataclass(frozen=True)
class View:
    """All that a rule may read."""

    args: ServerArgs  # the user's, with what earlier rules declared; None where still open
    platform: Platform
    model: ModelConfig
    draft: ModelConfig | None = None
    chat_template: str = ""


@dataclass(frozen=True)
class Required:
    """A value that the user may not contradict. A plain one gives way to the user's choice."""

    value: Any
    reason: str


Declarations = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    name: str
    declare: Callable[[View], Declarations | None]
    overrides: tuple["Rule", ...] = ()


@dataclass
class RuleSet:
    """Rules in the order of their definition. Each decorator registers one function."""

    rules: list[Rule] = field(default_factory=list)

    def rule(
        self,
        *architectures: str,
        when: Callable[[View], bool] = lambda view: True,
        overrides: tuple[Rule, ...] = (),
    ) -> Callable[[Callable[[View], Declarations | None]], Rule]:
        """A function that declares values or raises ConfigError, where its conditions hold.

        `architectures` are prefixes of class names; without any, every model matches.
        """

        def register(function: Callable[[View], Declarations | None]) -> Rule:
            def declare(view: View) -> Declarations | None:
                matches = view.model.architecture.startswith(architectures or "")
                return function(view) if matches and when(view) else None

            self.rules.append(Rule(function.__name__, declare, overrides))
            return self.rules[-1]

        return register

    def default(self, name: str) -> Callable[[Callable[[View], Any]], Rule]:
        """A function that gives the value of a field that the user and earlier rules left open."""

        def register(function: Callable[[View], Any]) -> Rule:
            def declare(view: View) -> Declarations | None:
                return {name: function(view)} if getattr(view.args, name) is None else None

            self.rules.append(Rule(function.__name__, declare))
            return self.rules[-1]

        return register


def apply_rules(view: View, rules: Iterable[Rule]) -> tuple[ServerArgs, dict[str, str]]:
    """The resolved arguments, and the source of each."""
    typed = {name for name, f in FIELDS.items() if getattr(view.args, name) != f.default}
    authors: dict[str, Rule] = {}
    for rule in rules:
        for name, declared in (rule.declare(view) or {}).items():
            if not FIELDS[name].option.automatic:
                raise TypeError(f"the rule {rule.name} declares {name}, which is not resolvable")
            value = declared.value if isinstance(declared, Required) else declared
            standing, author = getattr(view.args, name), authors.get(name)
            if name in typed:
                if isinstance(declared, Required) and value != standing:
                    raise ConfigError(
                        f"{spelled(name, standing)} cannot be used: {declared.reason}."
                        f" Leave it out, or pass {spelled(name, value)}"
                    )
            elif author is None or author in rule.overrides:
                authors[name] = rule
                view = replace(view, args=replace(view.args, **{name: value}))
            elif value != standing and rule not in author.overrides:
                raise ConfigError(
                    f"the rules {author.name} ({standing}) and {rule.name} ({value}) disagree"
                    f" about {flag(name)}. Pass it explicitly"
                )
    sources = dict.fromkeys(FIELDS, "default") | dict.fromkeys(typed, "user")
    return view.args, sources | {name: rule.name for name, rule in authors.items()}
