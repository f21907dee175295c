"""Runs in a framework's environment, and calls the functions of its recipe. Usage: driver.py NAME RECIPE.

Each line of stdin is a request with `url`, `key`, `mode` and `prompts`. Its response is one line of stdout,
with the `texts` that the framework's user received, or an `error`.
"""

import asyncio
import contextlib
import io
import json
import os
import re
import sys
import traceback
from types import SimpleNamespace

# Stands for the reply that the agent's previous text gives for allowing a tool call.
ALLOW_PROMPT = "ALLOW"


def resolve_prompt(prompt, earlier_texts):
    return re.search(r'"(allow \w+)"', earlier_texts[-1])[1] if prompt == ALLOW_PROMPT else prompt


async def send_prompts(prompts, send_prompt):
    texts = []
    for prompt in prompts:
        texts.append(await send_prompt(resolve_prompt(prompt, texts)))
    return texts


async def run_conversation_with_litellm(recipe, url, key, mode, prompts):
    messages = []
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        text = recipe.ask(url, key, messages, mode == "streaming")
        messages.append({"role": "assistant", "content": text})
    return [message["content"] for message in messages[1::2]]


async def run_conversation_with_agent_framework(recipe, url, key, mode, prompts):
    agent = await recipe.create_agent(url, key)
    session = agent.create_session()
    return await send_prompts(prompts, lambda prompt: recipe.ask(agent, session, prompt, mode == "streaming"))


async def run_conversation_with_strands(recipe, url, key, mode, prompts):
    agent = recipe.create_agent(url, key)
    return [await recipe.ask(agent, prompt) for prompt in prompts]


async def run_conversation_with_adk(recipe, url, key, mode, prompts):
    runner, session = await recipe.start_session(url, key, mode == "streaming")
    return await send_prompts(prompts, lambda prompt: recipe.ask(runner, session, prompt))


async def run_conversation_with_crewai(recipe, url, key, mode, prompts):
    """See crewai_model.py for the formats of the task's description and of the crew's result."""
    from crewai.a2a.updates import PollingConfig

    options = {
        "polling": {"updates": PollingConfig(interval=0.2)},
        "streaming": {},
        "answer_only_key": {},
        "trusted": {"trust_remote_completion_status": True},
    }[mode]
    auth = (recipe.AnswerOnlyAuth if mode in ("streaming", "trusted") else recipe.APIKeyAuth)(api_key=key)
    description = "".join(f"<prompt>{prompt}</prompt>" for prompt in prompts)
    result = await asyncio.to_thread(recipe.ask, url, auth, description, **options)
    return [result] if mode == "trusted" else json.loads(result)


def run_recipe(code, module_name):
    namespace = {"__name__": module_name}
    exec(code, namespace)
    return SimpleNamespace(**namespace)


def handle_request(name, code, url, key, mode, prompts):
    if mode == "main":
        os.environ.update(AGENT_URL=url, AGENT_KEY=key)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_recipe(code, "__main__")
        return [output.getvalue()]
    return asyncio.run(
        globals()[f"run_conversation_with_{name}"](run_recipe(code, "recipe"), url, key, mode, prompts)
    )


def main(name, source):
    code = compile(source, "recipe", "exec")
    # Frameworks print to stdout, so responses use a copy of it.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            response = {"texts": handle_request(name, code, **json.loads(line))}
        except Exception as error:
            traceback.print_exc()
            response = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
