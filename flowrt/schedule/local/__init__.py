"""Run plans in this process."""
