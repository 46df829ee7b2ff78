"""Holds the layout rules against real loaders, on small real models that are damaged one file at a time.

    python -m tests.mutation [FAMILY ...]    # prints the figures, and each mutant that we got wrong

With MUTATION_CACHE set to a directory, each loader's outcome is kept there by the digest of the tree.
"""
