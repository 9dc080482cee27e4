"""The steps that call no model: functions, approvals and nested flows."""
