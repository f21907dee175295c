"""The text functions of the Python API. They are defined in `protocol`, because the server uses them too."""

from bridge.protocol.text import printable, text_of

__all__ = ["printable", "text_of"]
