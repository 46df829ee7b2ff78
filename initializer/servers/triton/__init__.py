"""Triton takes DEST as a repository: NAME/config.pbtxt and NAME/VERSION/FILE for each model."""

from initializer.servers.triton.arrangement import arrange, complete, complete_in_place
from initializer.servers.triton.repository import check

__all__ = ["arrange", "check", "complete", "complete_in_place"]
