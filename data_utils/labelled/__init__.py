"""The files of a task: labelled rows in, and predictions out."""
