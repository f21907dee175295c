import json
import subprocess
from pathlib import Path

import pytest

from tests.interop.frameworks.agents import ANSWER_ONLY_KEY
from tests.interop.frameworks.crewai_model import CrewModelHandler
from tests.support.sockets import serve_http

DRIVER = Path(__file__).with_name("driver.py")


class FrameworkError(Exception):
    """The framework raised an exception. The argument is its type and message."""


class FrameworkProcess:
    """One process runs all cases of a framework, since its imports are slow."""

    def __init__(self, framework, directory, model_url):
        variables = {
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "OTEL_SDK_DISABLED": "true",
            "OPENAI_API_KEY": "dummy",
            "OPENAI_BASE_URL": model_url,
        }
        self._process = subprocess.Popen(
            [framework.install_environment(), "-I", DRIVER, framework.name, framework.read_recipe()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=directory,
            env=variables | framework.variables,
        )

    @property
    def is_running(self):
        return self._process.poll() is None

    def send_prompts(self, agent, mode, *prompts):
        """Send `prompts` to `agent` in one conversation, and return the text received for each."""
        key = ANSWER_ONLY_KEY if mode == "answer_only_key" else agent.key
        request = {"url": agent.url, "key": key, "mode": mode, "prompts": prompts}
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            response = json.loads(self._process.stdout.readline())
        except BaseException:  # after a test's timeout, the next test must not read this response
            self.stop()
            raise
        if "error" in response:
            raise FrameworkError(response["error"])
        return response["texts"]

    def stop(self):
        with self._process:
            self._process.kill()


@pytest.fixture(scope="session")
def get_process(tmp_path_factory):
    """Returns the process of a framework, which starts on first use."""
    processes = {}

    def get_or_start_process(framework):
        if framework.name not in processes or not processes[framework.name].is_running:
            directory = tmp_path_factory.mktemp(framework.name)
            processes[framework.name] = FrameworkProcess(framework, directory, model_url)
        return processes[framework.name]

    with serve_http(CrewModelHandler) as model:
        model_url = f"http://127.0.0.1:{model.server_port}/v1"
        yield get_or_start_process
    for process in processes.values():
        process.stop()
