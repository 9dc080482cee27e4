"""The run option `otel`."""
