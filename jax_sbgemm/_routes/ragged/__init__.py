"""The routes of a ragged formula, and the way from an indexed one to it."""
