"""What the rules of every model server share: a view of the files, an editor, a report and common checks.

Nothing here changes a file, or knows which servers exist. The package `servers` builds on this one.
"""
