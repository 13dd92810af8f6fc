"""The examples of GLUE's tasks and of the user's."""
