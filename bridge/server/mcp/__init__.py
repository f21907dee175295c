"""`POST /mcp`: the agents as tools of the Model Context Protocol."""
