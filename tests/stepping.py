"""Hand-made step plans, for tests that drive an executor without a scheduler."""

from array import array

from samewise.args import ServerArgs, resolve
from samewise.contracts.plan import Pick, Sampler, Segment, StepPlan
from samewise.executor import start_executor

GREEDY = Sampler()


def executor_for(folder, **flags):
    small = {"max_total_tokens": 1024, "max_running_requests": 8, "skip_tokenizer_init": True}
    return start_executor(resolve(ServerArgs(model_path=str(folder), **small | flags)))


def segment(tokens, start=0, first_page=1, picks=None, **fields):
    """Tokens on consecutive pages. By default it picks greedily after the last."""
    count = -(-(start + len(tokens)) // 16)
    pages = array("i", range(first_page, first_page + count)).tobytes()
    picks = [Pick(len(tokens) - 1, GREEDY)] if picks is None else picks
    return Segment(start, list(tokens), pages, picks, window_pages=pages, **fields)


def scoring(tokens):
    """Picks that give the logprob of each token after the first."""
    return [Pick(row, GREEDY, forced=token) for row, token in enumerate(tokens[1:])]


def run(executor, *segments, **fields):
    executor.launch(StepPlan(list(segments), **fields))
    return executor.collect()
