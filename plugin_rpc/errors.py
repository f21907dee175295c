"""Exception types of the plugin port."""


class PortError(Exception):
    """The port cannot be opened with the given settings. The message names the setting to change."""


class WireError(Exception):
    """The peer violated the protocol or exceeded a limit, so the connection must be closed."""


class LinkDown(Exception):
    """The connection failed before a call was sent or before its reply arrived."""
