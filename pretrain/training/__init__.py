"""The loop and the step, with the model, optimisers, ranks, validation and live logs that they need."""
