"""The answer finder of the Python API. It is defined in `protocol`, because the server uses it too."""

from bridge.protocol.answer import Answer, find_answer

__all__ = ["Answer", "find_answer"]
