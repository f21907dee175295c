"""Resource limits and timeouts for each peer. Durations are in seconds."""

MAX_MESSAGE_BYTES = 8 * 1024 * 1024
MAX_CONNECTIONS = 32  # a Hub leaves its previous connection open each time it reconnects
MAX_STREAMS = 8  # a Hub uses five per connection
MAX_UNSENT_BYTES = 4 * MAX_MESSAGE_BYTES  # for a peer that does not read
MAX_QUEUED_CONFIGURES = 16

MAX_GOB_TYPES = 128
MAX_GOB_DEFINITION_BYTES = 16 * 1024
MAX_GOB_DEPTH = 32
MAX_GOB_VALUES = 50_000  # per message; bounds the time that decoding blocks the reactor

PREFACE_TIMEOUT = 10
KEEPALIVE_INTERVAL = 30
CLOSE_TIMEOUT = 0.5  # a go-plugin host kills a plugin that takes 2 s to exit
