"""What is specific to Claude Code, and shared by the open session and the local backend's driver."""
