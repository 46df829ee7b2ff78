"""Translates the URIs that Hadoop, Spark and MLflow write for S3 and for Azure Blob Storage."""

import re
from urllib.parse import quote

from initializer.core.urls import Url

_S3 = re.compile(r"s3[an]://(.*)", re.I | re.DOTALL)
_AZURE = re.compile(r"(?:wasb|abfs)s?://([\w$-]+)@(\w+)\.(?:blob|dfs)\.([\w.-]+)(/[^?]*)?(\?.*)?", re.I)


def from_hadoop(url: Url) -> Url | None:
    """Return the same place as our sources spell it, or None if `url` is not in Hadoop's form."""
    if s3 := _S3.fullmatch(url.reveal()):
        return Url(f"s3://{s3[1]}")
    if azure := _AZURE.fullmatch(url.reveal()):
        container, account, domain, path, query = azure.groups("")
        return Url(f"https://{account}.blob.{domain}/{container}{quote(path, errors='replace')}{query}")
    return None
