"""Remotes in rclone's notation, as Seldon uses them."""
