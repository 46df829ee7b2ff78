"""Temporary: the old home of Job."""

from initializer.pipeline.setup import Job as Job
