import pytest

from samewise.contracts.errors import RequestError
from samewise.contracts.messages import Generate, Sampling
from samewise.engine import limits


def test_choices_cannot_multiply_long_prompts_without_bound():
    """The scheduler holds a copy of the prompt for each choice."""
    command = Generate(id=0, prompt=[5] * 2**17, sampling=Sampling(max_new_tokens=1))
    limits.check_totals([command] * limits.CHOICES, room=2**18)
    with pytest.raises(RequestError, match="prompt tokens times n"):
        limits.check_totals([command] * limits.SEQUENCES, room=2**18)
