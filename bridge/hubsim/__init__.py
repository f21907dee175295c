"""A simulated Scion Hub for the demo, the tests and the benchmarks.

`hub.Hub` is the state and `api.Api` its REST interface; both run on any clock, without I/O.
`web.start_server` serves them on a socket, and `dialer.Dialer` dials a broker plugin.
"""
