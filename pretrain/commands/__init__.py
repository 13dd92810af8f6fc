"""A module for each command, with its `main`, and the steps that several of them share."""
