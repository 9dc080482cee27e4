"""Ray, OpenTelemetry, MCP and other frameworks. Each is loaded only when a run asks for it."""
