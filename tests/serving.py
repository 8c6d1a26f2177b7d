"""A real `samewise serve` process on a free loopback port."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx
import openai
import psutil
from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smol_tokenizer() -> str:
    return snapshot_download(SMOL, allow_patterns=["*.json", "merges.txt"])


def wait_until(condition: Callable[[], Any], seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """Keywords are flags. `http` is a plain client and `client` is OpenAI's."""

    MAIN = ("-m", "samewise")

    def __init__(self, model: str | Path, **flags: Any) -> None:
        command = [sys.executable, *self.MAIN, "serve", f"--model={model}", "--port=0"]
        for name, value in flags.items():
            command.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(command, stdout=self._log, stderr=subprocess.STDOUT)
        try:
            self.url = wait_until(self._announced_url, 600)
        except BaseException:
            self.process.kill()
            raise
        key = flags.get("api_key", "unused")
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        [self.scheduler] = self.process.children()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def post(self, path: str, **body: Any) -> Any:
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def state(self) -> dict[str, Any]:
        return self.http.get("/server_info").json()["internal_states"][0]

    def wait_until_idle(self) -> None:
        """Also checks that every page has come back."""
        wait_until(lambda: not (state := self.state())["running"] + state["waiting"])
        state = self.state()
        for pool, total in state["total"].items():
            assert state["free"][pool] + state["evictable"][pool] == total

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.client.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.wait(150)
        self._log.close()

    def _announced_url(self) -> str | None:
        assert self.process.poll() is None, self.log
        found = re.search(r"serving .* on (http://\S+)\n", self.log)
        return found[1] if found else None
