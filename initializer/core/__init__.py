"""The types and rules that every layer shares. It imports no other package of ours."""
