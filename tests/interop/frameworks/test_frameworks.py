"""Each framework, run with the manual's recipe, gives its user the agent's exact text."""

import pytest

from tests.interop.frameworks.agents import (
    DEFAULT_REPLY,
    Reply,
    serve_claude_agent,
    serve_hub_agent,
    serve_local_agent,
)
from tests.interop.frameworks.catalog import FRAMEWORKS, MANUAL_PAGE
from tests.interop.frameworks.conftest import FrameworkError
from tests.interop.frameworks.driver import ALLOW_PROMPT

# Shorter than the 120 s for which a question reserves the slot, so a reply that waits for that fails.
pytestmark = pytest.mark.timeout(100)

# To run the cases against another backend, add a function that takes a directory and `timeouts.send_message`.
BACKENDS = {"hub": serve_hub_agent, "local": serve_local_agent}
SHORT_SEND_TIMEOUT = 1
PIECES = ('First, "quoted" and 日本語.', "Second:\n\n    indented {code}", "Third.")


def parametrize_modes(*excluded_modes, frameworks=FRAMEWORKS):
    cases = [
        pytest.param(framework, mode, id=f"{framework.name}-{mode}")
        for framework in frameworks
        for mode in framework.modes
        if mode not in excluded_modes
    ]
    return pytest.mark.parametrize(("framework", "mode"), cases)


each_mode = parametrize_modes()
# In the mode `trusted`, CrewAI ends its task at the first answer, and returns only that text.
each_conversation_mode = parametrize_modes("trusted")
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)


@pytest.fixture(scope="module", params=BACKENDS)
def serve_agent(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="module")
def agent(serve_agent, tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("bridge"), 60) as agent:
        yield agent


@pytest.fixture(scope="module")
def short_timeout_agent(serve_agent, tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("bridge"), SHORT_SEND_TIMEOUT) as agent:
        yield agent


@pytest.fixture(scope="module")
def claude_agent(tmp_path_factory):
    with serve_claude_agent(tmp_path_factory.mktemp("claude")) as agent:
        yield agent


@pytest.fixture
def check_conversation(get_process, framework, mode):
    """Asserts that the framework returns the text of each of `replies`. Returns the prompts."""

    def send_and_compare(agent, *replies):
        prompts = [agent.script_reply(reply) for reply in replies]
        assert get_process(framework).send_prompts(agent, mode, *prompts) == [reply.text for reply in replies]
        return prompts

    return send_and_compare


@each_framework
def test_recipe_runs_as_a_program(get_process, framework, agent):
    [output] = get_process(framework).send_prompts(agent, "main")
    # CrewAI prints the result of its mock model, which is a JSON list.
    assert output.strip().splitlines()[-1] in (DEFAULT_REPLY.text, f'["{DEFAULT_REPLY.text}"]')


@each_framework
def test_manual_names_the_pinned_version(framework):
    package = framework.requirement.partition("[")[0]
    pins = dict(line.split()[0].split("==") for line in framework.lock_file.read_text().splitlines())
    [row] = [
        line for line in MANUAL_PAGE.read_text().splitlines() if line.startswith(f"| [{framework.title}]")
    ]
    assert f"`{framework.requirement}`" in row and f"| {pins[package]} |" in row


@each_mode
def test_short_answer(check_conversation, agent):
    check_conversation(agent, Reply(("Forty-two.",)))


@each_mode
def test_answer_after_progress(check_conversation, agent):
    check_conversation(agent, Reply(("Forty-two.",), progress="On it.", delay=0.2))


@each_mode
def test_split_answer(check_conversation, agent):
    check_conversation(agent, Reply(PIECES))


@each_mode
def test_answer_after_waiting_in_the_queue(check_conversation, agent):
    agent.start_task(agent.script_reply(Reply(("For another task.",), delay=1)))
    check_conversation(agent, Reply(("Forty-two.",)))


@each_conversation_mode
def test_question_and_reply(check_conversation, agent, serve_agent):
    if serve_agent is serve_local_agent:
        pytest.skip("a local agent asks only for approvals")
    check_conversation(agent, Reply(("Which day?",), is_question=True), Reply(("Booked for Monday.",)))


@parametrize_modes("trusted", frameworks=[each for each in FRAMEWORKS if each.keeps_context])
def test_approval_request_and_reply(get_process, framework, mode, agent, serve_agent):
    if serve_agent is not serve_local_agent:
        pytest.skip("only a local agent asks for approvals")
    prompt = agent.script_reply(Reply((), is_question=True))
    question, answer = get_process(framework).send_prompts(agent, mode, prompt, ALLOW_PROMPT)
    assert question.startswith("The agent asks to use a tool (edit): Use edit")
    assert answer == "id-allow_once"


@each_conversation_mode
def test_second_turn(check_conversation, agent, framework):
    prompts = check_conversation(agent, Reply(("First answer.",)), Reply(("Second answer.",)))
    if framework.keeps_context:
        first_task, second_task = map(agent.find_task, prompts)
        assert first_task["id"] != second_task["id"]
        assert first_task["contextId"] == second_task["contextId"]


@each_mode
def test_slow_turn_gives_the_answer_or_an_error_that_names_the_task(
    get_process, framework, mode, short_timeout_agent
):
    agent, process = short_timeout_agent, get_process(framework)
    prompt = agent.script_reply(Reply(("At last.",), progress="On it.", delay=SHORT_SEND_TIMEOUT + 1))
    if mode == "blocking":
        with pytest.raises(FrameworkError) as raised:
            process.send_prompts(agent, mode, prompt)
        assert agent.find_task(prompt)["id"] in str(raised.value)
    else:
        assert process.send_prompts(agent, mode, prompt) == ["At last."]


@each_mode
def test_failure_gives_its_reason(get_process, framework, mode, agent, request):
    request.addfinalizer(agent.restart)
    prompt = agent.script_reply(Reply((), progress="On it.", delay=0.2, is_crash=True))
    try:
        [text] = get_process(framework).send_prompts(agent, mode, prompt)
    except FrameworkError as error:
        text = str(error)
    status = agent.find_task(prompt)["status"]
    assert status["state"] == "TASK_STATE_FAILED"
    assert status["message"]["parts"][0]["text"] in text


@parametrize_modes("answer_only_key")  # a Claude server has one key
def test_claude_answer_with_streamed_tokens_and_a_file(check_conversation, claude_agent):
    [prompt] = check_conversation(claude_agent, Reply(PIECES, progress="Let me write that."))
    assert claude_agent.find_task(prompt)["status"]["state"] == "TASK_STATE_COMPLETED"
