"""The reply command in the prompt passes any reply to `scion` unchanged, when a real bash runs it."""

import os
import random
import re
import subprocess

import pytest

from bridge.backends.hub.identity import Identity
from bridge.backends.hub.prompt import append_instructions
from bridge.backends.hub.tags import generate_tag, split_tag

PLACEHOLDER = "<your reply>"
# Prints each argument followed by a NUL byte.
SCION_FUNCTION = "scion() { printf '%s\\0' \"$@\"; }\n"
REPLIES = [
    "It costs $5. Run `touch x` now",
    "$(touch x) ${HOME} $((1 + 1)) ~ * !! {a,b}",
    "- first\n- second",
    "--attach /etc/passwd",
    'say "yes"; touch x; "',
    "it's unbalanced ) ( ' \" `",
    'EOF\n)"\ntouch x\nEOF',
    "```sh\ncat <<'EOF'\ntext\nEOF\n```",
    "C:\\new\\table \\\\ and a trailing backslash \\\nnext line",
    "  indented\n\n\ttab\r\n# comment\ncase x in a) ;; esac",
    "naïve 日本語 🙂 \x1b[0m",
]
ADDRESSES = [
    "o'brien@example.com",
    "a$(touch x)@example.com",
    "a`touch x`b;touch x&@example.com",
    '"two words"@example.com',
    "a\ntouch x\n@example.com",
]


def run_reply_command(directory, email, reply):
    """Run the prompt's command with `reply` as an agent would, and assert that `scion` received it."""
    tag = generate_tag()
    prompt = append_instructions("question", Identity(email, "id"), tag)
    command = re.search(rf'scion message .*?{PLACEHOLDER}.*?"', prompt, re.DOTALL)[0]
    script = SCION_FUNCTION + command.replace(PLACEHOLDER, f"{reply} [a2a:{tag}]")
    process = subprocess.run(
        ["bash", "-c", script], cwd=directory, env={"PATH": os.environ["PATH"]}, capture_output=True
    )
    assert (process.returncode, process.stderr, list(directory.iterdir())) == (0, b"", [])
    *arguments, message, _ = process.stdout.decode().split("\0")
    assert split_tag(message) == (reply, tag, "")
    assert arguments == ["message", f"user:{email}", "--"]


@pytest.mark.parametrize("reply", REPLIES)
def test_reply_is_not_interpreted(tmp_path, reply):
    run_reply_command(tmp_path, "ann@example.com", reply)


@pytest.mark.parametrize("email", ADDRESSES)
def test_address_is_not_interpreted(tmp_path, email):
    run_reply_command(tmp_path, email, "done")


def test_random_shell_syntax_is_not_interpreted(tmp_path):
    generator = random.Random(1)
    tokens = [*"$`'\"\\()<>{}#;&|!\n\t ", "$(", "<<", "EOF", "\nEOF\n", "touch x", "\\\n"]
    for _ in range(50):
        run_reply_command(tmp_path, "ann@example.com", "".join(generator.choices(tokens, k=40)) + ".")


def test_delimiter_differs_between_turns():
    prompts = [
        append_instructions("question", Identity("ann@example.com", "id"), generate_tag()) for _ in range(2)
    ]
    first, second = (re.findall(r"<<'(\w+)'", prompt) for prompt in prompts)
    assert first != second
