"""The rules that decide whether a model is trusted: allowed sources, lock files, signatures and pickles.

Decryption is here too. Each check is handed its input, and reaches no store, network or volume.
"""
