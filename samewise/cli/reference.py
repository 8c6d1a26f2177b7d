"""Prints docs/arguments.md (`make docs`)."""

from itertools import groupby

from samewise.args.fields import Field
from samewise.args.server_args import FIELDS
from samewise.cli.options import describe_default, spellings

_INTRODUCTION = """\
# Arguments

<!-- Generated from samewise/args/server_args.py by `make docs`. -->

Every command that starts an engine takes these flags, and `Engine` takes the same names as
keywords: `--max-total-tokens 4096` is `max_total_tokens=4096`.

A default in *italics* is chosen by a rule, from the model and the machine. `auto` leaves the choice
to the rule too. A rule never replaces a value that you gave: one that cannot work is an error.
To see each value and the rule that chose it, without loading any weights:

```sh
samewise config --model-path HuggingFaceTB/SmolLM2-360M-Instruct
samewise config --model-path HuggingFaceTB/SmolLM2-360M-Instruct --assume-platform sm90 --json
```

A hub model whose weights are in the local cache starts without the network, so it stays at the
revision that was downloaded. `hf download NAME` updates it.
"""


def render() -> str:
    parts = [_INTRODUCTION]
    for section, fields in groupby(FIELDS.values(), lambda field: field.option.section.title):
        rows = "".join(map(_row, fields))
        parts.append(f"## {section}\n\n| Flag | Default | Meaning |\n|---|---|---|\n{rows}")
    return "\n".join(parts)


def _row(field: Field) -> str:
    flags = ", ".join(f"`{flag}`" for spelling in spellings(field) for flag in spelling.split("/"))
    default, meaning = describe_default(field) or "", field.option.help
    if field.choices:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in field.choices)}."
    if field.option.envvar:
        meaning += f" Also read from `{field.option.envvar}`."
    return f"| {flags} | {f'*{default}*' if field.option.automatic else default} | {meaning} |\n"


if __name__ == "__main__":
    print(render(), end="")
