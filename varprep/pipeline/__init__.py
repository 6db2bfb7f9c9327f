"""What a user composes: the stages as functions, the handle that they pass on, and recipes."""
