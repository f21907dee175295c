"""The shell parser, compared with a real bash."""

import random
import subprocess

from bridge.backends.claude.shell import parse_commands
from tests.support.tools import require_program


def test_parsed_arguments_equal_the_ones_that_bash_passes(tmp_path):
    (tmp_path / "a").touch()
    generator = random.Random(1)
    fragments = [*"aaa   ''\"\"\\$`*?~#{},=:!()<>&\n\té", "; show ", " && show ", " 2>/dev/null"]
    scripts = [
        "show " + "".join(generator.choices(fragments, k=generator.randint(1, 8))) for _ in range(20_000)
    ]
    parsed = {script.strip(" \n"): commands for script in scripts if (commands := parse_commands(script))}
    parsed = {
        script: commands for script, commands in parsed.items() if {argv[0] for argv in commands} == {"show"}
    }
    assert len(parsed) > 300
    program = "show() { printf '%s\\0' show \"$@\"; }\n" + "\n".join(parsed)
    output = subprocess.run(
        [require_program("bash")],
        input=program,
        cwd=tmp_path,
        env={},
        text=True,
        capture_output=True,
        check=True,
    ).stdout
    assert output.split("\0")[:-1] == [
        word for commands in parsed.values() for argv in commands for word in argv
    ]
