"""Checks a grammar, if need be in a process of its own.

llguidance follows references by recursion, and a chain of a few thousand overflows the stack, which
kills the process. This file is also that process's script, so it imports nothing of samewise.
"""

import json
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

_HARMLESS_LENGTH = 2048  # the shortest grammar known to overflow 8 MiB is five times as long
_STACK_BYTES = 4 * 2**20  # half of a usual thread's, so that what passes has room to spare
_PROCESSOR_SECONDS = 10


def check(text: str) -> tuple[str, str]:
    """Takes Lark or GBNF. Gives it as Lark, and what is wrong with it, if anything."""
    if len(text) <= _HARMLESS_LENGTH:
        return _check_here(text)
    child = subprocess.run(
        [sys.executable, "-P", __file__], input=text.encode(), capture_output=True
    )
    if child.returncode < 0:
        return text, f"its references nest too deeply, or it needs over {_PROCESSOR_SECONDS} s"
    lark, problem = json.loads(child.stdout)
    return lark, problem


def _check_here(text: str) -> tuple[str, str]:
    try:
        lark = any_to_lark(text)
    except Exception as error:  # the converter raises nothing narrower
        return text, f"it is neither Lark nor GBNF: {error}"
    return lark, LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_PROCESSOR_SECONDS, _PROCESSOR_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    given = sys.stdin.buffer.read().decode()
    threading.Thread(target=lambda: print(json.dumps(_check_here(given)))).start()
