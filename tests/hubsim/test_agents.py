import random

from bridge.hubsim.scripts import echo_without_tag, ignore_prompt, run_demo_turn

TAG = "[a2a:abcd1234]"


def append_tag_instruction(text, tag=TAG):
    return f"{text}\n\nEnd your answer with {tag}, or a question with {tag[:-1]}?]."


async def echo_after_delay(turn):
    await turn.sleep(10)
    turn.send_reply(turn.text)


def test_echo_uses_the_tag_of_the_last_paragraph(environment):
    environment.send_prompt(append_tag_instruction("see\n\n[a2a:zzzzzzzz]"))
    assert environment.list_texts()[-1] == f"echo: see\n\n[a2a:zzzzzzzz] {TAG}"
    assert environment.agent.activity == ("idle" if environment.name == "older" else "working")


def test_untagged_echo_reports_completed(environment):
    environment.agent.script = echo_without_tag
    environment.send_prompt(append_tag_instruction("hi"))
    assert (environment.list_texts()[-1], environment.agent.activity) == ("echo: hi", "completed")


def test_demo_agent_sends_status_then_reply_or_requests_input(newer):
    newer.agent.script = run_demo_turn
    newer.send_prompt(append_tag_instruction("hi"))
    assert newer.list_texts()[1:] == ["Working on it."]
    newer.clock.advance(1)
    assert newer.list_texts()[-1].endswith(f"You said: hi {TAG}")
    newer.send_prompt(append_tag_instruction("Ask me something"))
    assert newer.list_texts()[-1].endswith("? [a2a:abcd1234?]")


def test_published_reply_messages_depend_on_profile(environment):
    async def send_attachment(turn):
        turn.send_message("done", attachments=["/out.txt"])

    environment.agent.script = send_attachment
    environment.send_prompt("hi")
    alice, owner = environment.alice.id, environment.hub.admin.id
    expected = {
        "older": [
            (f"scion.grove.{environment.project.id}.user.{alice}.messages", "instruction", ()),
            (f"scion.grove.{environment.project.id}.user.{owner}.messages", "assistant-reply", ()),
        ],
        "middle": [
            (f"scion.project.{environment.project.id}.user.{alice}.messages", "instruction", ("/out.txt",))
        ],
        "newer": [],
    }
    assert [(topic, sent.type, sent.attachments) for topic, sent in environment.published] == expected[
        environment.name
    ]


def test_long_reply_is_split_at_max_reply_characters(environment):
    environment.send_prompt(append_tag_instruction("x" * 3990))
    chunks = environment.list_texts()[1:]
    assert len(chunks) == (3 if environment.name == "middle" else 1)
    assert "".join(chunks) == f"echo: {'x' * 3990} {TAG}"
    assert chunks[-1].endswith(TAG)


def test_older_hub_sends_untagged_question_to_owner(environment):
    async def send_untagged_question(turn):
        turn.request_input("Which?", tagged=False)

    environment.agent.script = send_untagged_question
    environment.send_prompt(append_tag_instruction("hi"))
    row = environment.agent.history.all_users.rows[-1]
    expected_recipient = environment.hub.admin if environment.name == "older" else environment.alice
    assert (row["type"], row["recipientId"]) == ("input-needed", expected_recipient.id)
    assert environment.agent.activity == "waiting_for_input"


def test_subscribers_are_notified_once_per_status_change(environment):
    async def report_completed(turn):
        turn.report_activity("completed", "done")

    environment.agent.script = report_completed
    environment.send_prompt("unheard")
    assert environment.published == []
    environment.send_prompt("first", notify=True)
    environment.send_prompt("second")
    ((_, notification),) = environment.published
    assert notification.msg == "helper has reached a state of COMPLETED: done"
    assert notification.status == ("" if environment.name == "older" else "COMPLETED")
    assert (
        environment.list_texts().count(notification.msg)
        == {"older": 0, "middle": 2, "newer": 1}[environment.name]
    )


def test_prompts_within_merge_window_are_merged_into_one_turn(newer):
    turns = []

    async def record_prompt(turn):
        turns.append(turn.prompt)

    newer.agent.script, newer.hub.merge_window = record_prompt, 2
    for text, delay in (("a", 1.5), ("b", 1.5), ("c", 2), ("d", 2)):
        newer.send_prompt(text)
        newer.clock.advance(delay)
    assert turns == ["a\n\nb\n\nc", "d"]


def test_interrupt_stops_turn_and_runs_before_buffered_prompt(newer):
    async def acknowledge_interrupt(turn):
        turn.send_message("stopped")

    newer.agent.script, newer.agent.on_interrupt, newer.hub.merge_window = (
        echo_after_delay,
        acknowledge_interrupt,
        2,
    )
    newer.send_prompt("running")
    newer.clock.advance(2)
    newer.send_prompt("buffered")
    newer.send_prompt("stop", interrupt=True)
    newer.clock.pump([2, 10, 10])
    assert newer.list_texts()[3:] == ["stopped", "buffered"]


def test_crash_discards_queued_prompts(newer):
    async def crash_after_delay(turn):
        await turn.sleep(1)
        turn.simulate_crash("out of memory")

    newer.agent.script = crash_after_delay
    newer.send_prompt("one")
    newer.send_prompt("two")
    newer.clock.advance(1)
    record = newer.send_get(f"agents/{newer.agent.id}").body
    assert (record["phase"], record["message"]) == ("error", "out of memory")
    newer.agent.script = ignore_prompt
    newer.agent.start()
    assert not newer.clock.getDelayedCalls()


def test_script_exception_sets_error_phase_and_message(newer):
    async def raise_key_error(turn):
        raise KeyError("oops")

    newer.agent.script = raise_key_error
    newer.send_prompt("hi")
    assert (newer.agent.phase, newer.agent.message) == ("error", "the script failed: KeyError('oops')")


def test_turns_are_serialized_and_complete_unless_interrupted(environment):
    rng = random.Random(7)
    started, finished, interrupted, sent = [], [], [], []

    async def run_recorded_turn(turn):
        assert len(started) == len(finished) + len(interrupted)
        started.append([prompt.msg for prompt in turn.prompts])
        await turn.sleep(rng.uniform(0, 4))
        finished.append(turn)

    environment.agent.script, environment.hub.merge_window = run_recorded_turn, 1
    for number in range(500):
        if rng.random() < 0.1:
            if environment.agent.terminal.turn:
                interrupted.append(environment.agent.terminal.turn)
            environment.send_prompt("stop", interrupt=True)
        else:
            sent.append(str(number))
            environment.send_prompt(str(number))
        environment.clock.advance(rng.uniform(0, 3))
    while environment.clock.getDelayedCalls():
        environment.clock.advance(4)
    assert [text for batch in started for text in batch] == sent
    assert interrupted
    assert len(started) == len(finished) + len(interrupted)
