"""The steps that do the work: agents, functions and approvals, with prompts and tools."""
