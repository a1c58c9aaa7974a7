"""Finding the step at which two run records part, and the cause."""
