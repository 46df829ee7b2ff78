"""Types and rules that every layer shares. Imports nothing else of ours."""
