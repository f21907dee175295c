"""HTTP on the reactor: the server connection, the outbound clients and the response memory budget."""
