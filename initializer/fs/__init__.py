"""Changes DEST safely: staging, locking, publishing through a journal, and recovery after a crash.

A run enters a `workspace`, which takes the `mutex` and undoes any interrupted update. Downloads go into its
`staging` area, and `previous` says which published files can be reused. `publish` then plans the renames, and
`journal` performs them.
"""
