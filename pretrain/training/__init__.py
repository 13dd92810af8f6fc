"""The loop and the step, with their model, optimisers, ranks, validation and live logs."""
