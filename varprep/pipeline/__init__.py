"""What a user composes: the stages as functions and the handle that they pass on."""
