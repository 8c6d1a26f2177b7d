"""New requests, until they are refused or fit to be queued."""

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
        self.ready: dict[int, Request] = {}
        self.compiling: dict[int, tuple[Request, Future[LLMatcher]]] = {}
        self._compiled: list[int] = []  # appended to by the compiler's threads

    def add(self, command: Generate) -> None:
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
            return
        self.ready[request.id] = request

    def take_ready(self) -> list[Request]:
        """In order of arrival. Those that are refused have ended."""
        while self._compiled:
            if entry := self.compiling.pop(self._compiled.pop(0), None):
                request, future = entry
                try:
                    request.matcher = future.result()
                except RequestError as error:
                    request.end("refused", str(error))
                self.ready[request.id] = request
        requests = list(self.ready.values())
        self.ready.clear()
        return requests

    def withdraw(self, request_id: int) -> Request | None:
        if entry := self.compiling.pop(request_id, None):
            entry[1].cancel()
            return entry[0]
        return self.ready.pop(request_id, None)
