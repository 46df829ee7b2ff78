"""Git repositories, with LFS."""
