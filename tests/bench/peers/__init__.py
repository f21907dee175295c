"""Small servers on the official SDKs that do the same job as the bridge.

Each takes the path of a JSON file of settings, checks an API key, stores tasks in SQLite (WAL) and serves
JSON-RPC at the bridge's paths. It sends each task to a Hub agent with a tag, and reads the reply from that
agent's message stream. The agent named `scripted` acts as programs/scripted.py does.
"""
