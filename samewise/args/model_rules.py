"""What particular models need. These rules run first; add a model's rule beside them."""

from samewise.args.rules import Declarations, RuleSet, View
from samewise.contracts.errors import ConfigError

MODEL_RULES = RuleSet()


@MODEL_RULES.rule("Gemma", "GptOss")
def overflows_float16(view: View) -> Declarations | None:
    if view.args.dtype == "float16":
        raise ConfigError(
            f"{view.model.architecture} overflows in --dtype float16. Pass bfloat16 or float32"
        )
    if view.platform.device == "cuda":
        return {"dtype": "bfloat16" if view.platform.has_bfloat16 else "float32"}
    return None


@MODEL_RULES.rule("Lfm2")
def lfm2_tool_calls(view: View) -> Declarations:
    """Its chat template does not always show the format."""
    return {"tool_call_parser": "lfm2"}
