"""What each command does. `cli` parses its arguments and prints its result."""
