"""An S3 bucket with dates and ETags of a test's choosing, at an address that is the same in every run."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import format_datetime

from tests.support.stand_ins import AnyKeyS3, odd_env
from tests.support.wire import Reply, Request, is_pointer

ENDPOINT = "http://store.test:9000"


@dataclass
class DatedStore:
    """The upstream of a FaultProxy, which the command reaches as its HTTP proxy."""

    objects: dict[str, bytes]
    date: datetime = datetime(2025, 1, 1, tzinfo=UTC)
    # If set, every object has this ETag, whatever its content. It is no MD5, so nothing checks the bytes.
    etag: str | None = None

    def __call__(self, request: Request) -> Reply:
        request.target = request.target.removeprefix(ENDPOINT)
        if self.etag:
            request.headers.pop("if-match", None)
        response = AnyKeyS3(self.objects)(request)
        if "etag" in response.headers:
            response.headers["last-modified"] = format_datetime(self.date, usegmt=True)
            response.headers["etag"] = f'"{self.etag}"' if self.etag else response.headers["etag"]
        elif response.status == 200:
            text = re.sub("(?<=<LastModified>)[^<]+", f"{self.date:%FT%T}.000Z", response.body.decode())
            response.body = (
                re.sub("(?<=<ETag>)[^<]+", f'"{self.etag}"', text) if self.etag else text
            ).encode()
        response.headers["content-length"] = str(len(response.body))
        return response


def env_for(proxy_url: str) -> dict[str, str]:
    return odd_env(ENDPOINT) | {"HTTP_PROXY": proxy_url}


def is_read(request: Request) -> bool:
    is_object = "/odd/" in request.path and not (request.path.endswith("/odd/") or is_pointer(request))
    return request.method == "GET" and is_object
