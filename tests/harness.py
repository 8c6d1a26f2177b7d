"""The scheduler and the real executor in this process, with no tokenizer and no sockets.

rig = Rig(tiny_checkpoint("llama"), dtype="float32", max_total_tokens=1024)
solo = rig.alone(job(prompt, max_new_tokens=20))
cold, warm = rig.run(job(prompt, max_new_tokens=20)) + rig.run(job(prompt, max_new_tokens=20))
assert solo == cold == warm and warm.finish.cached_tokens
"""

import dataclasses
import itertools
import random
from dataclasses import dataclass, field

from msgspec import structs

from samewise.args import ServerArgs, resolve
from samewise.contracts.messages import Finish, Generate, Logprob, Sampling
from samewise.scheduler import Scheduler

_ids = itertools.count()


def random_tokens(count, seed):
    """Ordinary tokens of a tiny checkpoint."""
    return random.Random(seed).choices(range(5, 261), k=count)


def job(prompt, *, score_from=None, cache_salt=None, top_logprobs=0, **sampling):
    """A request for logprobs; by default for 16 greedy tokens, with no draft."""
    defaults = {"max_new_tokens": 16, "temperature": 0.0, "draft_tokens": 0}
    return Generate(
        id=-1,
        prompt=prompt,
        sampling=Sampling(**defaults | sampling),
        logprobs=True,
        top_logprobs=top_logprobs,
        score_from=score_from,
        cache_salt=cache_salt,
    )


def drafting(command, draft_tokens):
    sampling = structs.replace(command.sampling, draft_tokens=draft_tokens)
    return structs.replace(command, sampling=sampling)


@dataclass
class Answer:
    """Equal answers have the same tokens, logprob bits and reason."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    reason: str | None = None
    finish: Finish | None = field(default=None, compare=False)
    id: int = field(default=-1, compare=False)


class Driver:
    """Feeds a scheduler and gathers its answers."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.open = {}

    def submit(self, command):
        """The answer fills as `step` is called."""
        answer = Answer(id=next(_ids))
        self.open[answer.id] = answer
        self.scheduler.add(structs.replace(command, id=answer.id))
        return answer

    def step(self):
        for progress in self.scheduler.step():
            answer = self.open[progress.id]
            answer.tokens += progress.tokens
            answer.logprobs += progress.logprobs or []
            if progress.prompt_logprobs is not None:
                answer.prompt_logprobs = progress.prompt_logprobs
            if progress.finish:
                answer.finish, answer.reason = progress.finish, progress.finish.reason
                del self.open[progress.id]

    def drain(self):
        while self.open or self.scheduler.busy:
            self.step()

    def run(self, *commands):
        """The answers to requests that arrive together."""
        answers = [self.submit(command) for command in commands]
        self.drain()
        return answers

    def alone(self, command):
        """The answer from an empty cache with no draft. It leaves the cache empty."""
        self.scheduler.flush_cache()
        [answer] = self.run(drafting(command, 0))
        self.scheduler.flush_cache()
        return answer


class Rig(Driver):
    def __init__(self, folder, **arguments):
        """`arguments` are those of ServerArgs."""
        from samewise.executor import start_executor

        defaults = {"max_total_tokens": 8192, "max_running_requests": 32, "dtype": "float32"}
        self.context = resolve(ServerArgs(model_path=str(folder), **defaults | arguments))
        self.executor = start_executor(self.context)
        self.restart()

    def restart(self, layout=None, **arguments):
        """A new scheduler on the loaded model: quick, and with an empty cache.

        `layout` makes pools smaller, as in {"pages": 8, "state_slots": 2}. `arguments` are
        resolved ones that only the scheduler reads; sizes may only shrink.
        """
        self.runner = Runner(self.executor, structs.replace(self.executor.layout, **layout or {}))
        args = dataclasses.replace(self.context.args, **arguments)
        super().__init__(Scheduler(structs.replace(self.context, args=args), self.runner))
        return self


class Runner:
    """The executor with pools of a given size. It keeps the plans that it has launched."""

    def __init__(self, executor, layout):
        self._executor, self.layout, self.plans = executor, layout, []

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def launch(self, plan):
        self.plans.append(plan)
        self._executor.launch(plan)

    def count_rows(self):
        return sum(len(segment.tokens) for plan in self.plans for segment in plan.segments)
