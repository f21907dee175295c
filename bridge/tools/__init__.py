"""What the MCP servers and the Claude Code plugin share: arguments, results and approvals. No I/O."""
