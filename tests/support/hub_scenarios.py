"""Set-up steps that several Hub backend tests share."""

from bridge.config.snapshot import Project
from bridge.hubsim.agent import Template
from bridge.protocol.model import TaskState as State
from tests.support.core import get_text
from tests.support.hub_environment import get_status_text


async def answer_with_slug(turn):
    turn.send_reply(turn.agent.slug)


def configure_provisioning(environment):
    environment.sections["projects"] = (Project(slug="demo", auto_provision=True, default_template="dev"),)
    environment.hub.templates["dev"] = Template(script=answer_with_slug, launch_seconds=6)
    environment.agent.script = answer_with_slug
    return environment


def get_responding_agent(environment, *args, **kwargs):
    task = environment.send_and_wait("who are you?", *args, **kwargs)
    assert task.status.state is State.COMPLETED, get_status_text(task)
    return environment.hub.find_agent(environment.project, get_text(task))


def get_attachment_names(task):
    return [part.filename for artifact in task.artifacts for part in artifact.parts if part.filename]


def send_with_file(turn, text, name):
    turn.agent.workspace[f"/workspace/{name}"] = b"x"
    turn.send_message(text, attachments=[f"/workspace/{name}"])
