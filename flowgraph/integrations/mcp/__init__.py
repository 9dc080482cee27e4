"""MCP servers as tools, and flows as MCP servers."""
