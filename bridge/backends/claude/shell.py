"""Parses the subset of shell syntax whose arguments are known without running a shell."""

import re
import shlex

_WORD = r"""(?:[\w@%+=:,./-]|(?<=\w)~|'[^']*+'|"(?:[^"$`\\]|\\[^"$`\\\n])*+")++(?!>)"""
_SIMPLE_COMMAND = re.compile(rf" *+({_WORD}(?: ++{_WORD})*+)(?: ++2>(?:&1|/dev/null))? *+(?:&&|\|\|?|;|\Z)")

# No option here follows symlinks while recursing, names a file, writes, or runs another program.
_READ_ONLY_OPTIONS = {
    "cat": "-n",
    "find": "-(i?name|i?path|type|maxdepth|mindepth|not|o|a|prune|print)",
    "grep": r"-[rnilcwohvEFHI]+|-[ABCm]\d*|--(include|exclude|exclude-dir)=.*",
    "head": r"-[nc]?\d*",
    "ls": "-[1aAdFhlrRSt]+",
    "pwd": "",
    "tail": r"-[nc]?\d*",
    "wc": "-[clmw]+",
}
READ_ONLY_PROGRAMS = tuple(_READ_ONLY_OPTIONS)


def parse_commands(script: str) -> list[list[str]] | None:
    """Return the argv of each command, or None if `script` has an expansion, a glob or a redirection."""
    commands, offset, script = [], 0, script.strip(" \n")
    while offset < len(script):
        match = _SIMPLE_COMMAND.match(script, offset)
        if match is None:
            return None
        commands.append(shlex.split(match[1]))
        offset = match.end()
    return commands


def split_words(script: str) -> list[str]:
    """Approximate the arguments of a script that `parse_commands` rejects."""
    return re.findall(r"[^\s=<>|;&()`]+", re.sub(r"""['"\\]""", "", script))


def is_read_only(argv: list[str]) -> bool:
    """Whether the command only reads its operands, or the working directory."""
    options = _READ_ONLY_OPTIONS.get(argv[0])
    return options is not None and all(re.fullmatch(options, word) for word in argv if word.startswith("-"))
