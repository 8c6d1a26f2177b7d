"""How declarations are arbitrated, on rules made for the purpose."""

import pytest

from samewise.args import ModelConfig, ServerArgs
from samewise.args.rules import Required, RuleSet, View, apply_rules
from samewise.contracts.errors import ConfigError
from samewise.contracts.platform import Platform


def page_size(rules, **typed):
    model = ModelConfig(folder="", architecture="ToyForCausalLM", config={}, raw={})
    args, sources = apply_rules(View(ServerArgs(model_path="m", **typed), Platform(), model), rules)
    return args.page_size, sources["page_size"]


def declaring(name, value, *architectures, **conditions):
    def function(view):
        return {"page_size": value}

    function.__name__ = name
    return RuleSet().rule(*architectures, **conditions)(function)


def test_a_preference_gives_way_to_the_user():
    assert page_size([declaring("a", 8)]) == (8, "a")
    assert page_size([declaring("a", 8)], page_size=4) == (4, "user")


def test_a_requirement_refuses_the_user_by_flag():
    rules = [declaring("a", Required(8, "toys need it"))]
    assert page_size(rules, page_size=8) == (8, "user")
    with pytest.raises(ConfigError, match=r"--page-size 4 .* toys need it.* --page-size 8"):
        page_size(rules, page_size=4)


def test_rules_that_disagree_are_an_error():
    assert page_size([declaring("a", 8), declaring("b", 8)]) == (8, "a")
    with pytest.raises(ConfigError, match=r"a \(8\) and b \(4\) disagree about --page-size"):
        page_size([declaring("a", 8), declaring("b", 4)])


def test_an_override_wins_in_either_order():
    weak = declaring("weak", 8)
    strong = declaring("strong", 4, overrides=(weak,))
    assert page_size([weak, strong]) == page_size([strong, weak]) == (4, "strong")


def test_rules_match_by_architecture_or_predicate():
    rules = [
        declaring("other", 1, "Llama"),
        declaring("gpu", 2, when=lambda view: view.platform.device == "cuda"),
        declaring("toy", 4, "Llama", "Toy"),
    ]
    assert page_size(rules) == (4, "toy")


def test_a_default_fills_only_what_is_open():
    fallback = RuleSet().default("page_size")(lambda view: 16)
    assert page_size([fallback])[0] == 16
    assert page_size([declaring("a", 8), fallback]) == (8, "a")


def test_only_resolvable_fields_may_be_declared():
    with pytest.raises(TypeError, match="port, which is not resolvable"):
        page_size([RuleSet().rule()(lambda view: {"port": 1})])
