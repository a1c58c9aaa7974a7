"""What properties are built from: their declaration, their result, and the tests that several share."""
