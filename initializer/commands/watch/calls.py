"""Stays only until endpoint.py imports ReloadRequest."""

from initializer.servers.base import ReloadRequest

Call = ReloadRequest
