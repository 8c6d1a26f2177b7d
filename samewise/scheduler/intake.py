"""New requests: refusing what can never fit, and holding those whose grammars are compiling."""

from concurrent.futures import Future

from llguidance import LLMatcher

from samewise.args import Context
from samewise.contracts.errors import RequestError
from samewise.contracts.messages import Generate
from samewise.scheduler.grammar import GrammarCompiler
from samewise.scheduler.request import Request


class Intake:
    def __init__(self, context: Context, pool_tokens: int) -> None:
        self.max_length = min(context.args.context_length, pool_tokens)
        self._limit = "the context" if self.max_length < pool_tokens else "the KV cache"
        self._grammars = GrammarCompiler(context)
        self.compiling: dict[int, tuple[Request, Future[LLMatcher]]] = {}
        self._compiled: list[int] = []  # appended to by the compiler's threads

    def add(self, command: Generate) -> Request | None:
        """A refused request has ended. One with a grammar comes later, from `take_compiled`."""
        prompt, output = len(command.prompt), command.sampling.max_new_tokens
        if output is None:
            output = max(1, self.max_length - prompt)
        request = Request(command, prompt + output)
        if not prompt:
            request.end("refused", "The prompt is empty.")
        elif prompt + output > self.max_length:
            request.end(
                "refused",
                f"The request needs {prompt + output} tokens ({prompt} of prompt and {output} of "
                f"output), but {self._limit} holds {self.max_length}.",
            )
        elif command.sampling.grammar is not None:
            future = self._grammars.submit(command.sampling.grammar)
            self.compiling[request.id] = request, future
            future.add_done_callback(lambda _: self._compiled.append(request.id))
            return None
        return request

    def take_compiled(self) -> list[Request]:
        requests = []
        while self._compiled:
            if entry := self.compiling.pop(self._compiled.pop(0), None):
                request, future = entry
                try:
                    request.matcher = future.result()
                except RequestError as error:
                    request.end("refused", str(error))
                requests.append(request)
        return requests

    def withdraw(self, request_id: int) -> Request | None:
        if request_id not in self.compiling:
            return None
        request, future = self.compiling.pop(request_id)
        future.cancel()
        return request
