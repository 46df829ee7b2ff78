"""`library.py boto3|obstore BUCKET FOLDER DEST`: the same download on a library's own transport.

It lists, reads pinned ranges in parallel, hashes and writes. It has no store checksum, ledger, second
listing or sync, so it shows the least that building on that library would cost.
"""

import hashlib
import os
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor

library, bucket, folder, dest = sys.argv[1:]
CONNECTIONS, STREAMS, PART = 64, 16, 8 * 2**20

if library == "boto3":
    import boto3
    from botocore.config import Config

    client = boto3.client("s3", config=Config(max_pool_connections=CONNECTIONS))
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{folder}/")
    objects = [(entry["Key"], entry["Size"], entry["ETag"]) for page in pages for entry in page["Contents"]]

    def read(key: str, etag: str, start: int, end: int) -> bytes:
        reply = client.get_object(Bucket=bucket, Key=key, IfMatch=etag, Range=f"bytes={start}-{end - 1}")
        return reply["Body"].read()
else:
    from obstore.store import S3Store

    store = S3Store(bucket)
    objects = [
        (entry["path"], entry["size"], entry["e_tag"]) for page in store.list(folder) for entry in page
    ]

    def read(key: str, etag: str, start: int, end: int) -> bytes:
        return store.get(key, options={"if_match": etag, "range": (start, end)}).bytes()


def fetch(key: str, size: int, etag: str) -> None:
    digest = hashlib.sha256()
    with open(f"{dest}/{os.path.basename(key)}", "wb", buffering=0) as file:

        def keep(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        if size <= PART:
            return keep(read(key, etag, 0, size))
        on_the_way = deque()
        for start in range(0, size, PART):
            on_the_way.append(parts.submit(read, key, etag, start, min(start + PART, size)))
            if len(on_the_way) >= max(1, STREAMS // len(objects)):
                keep(on_the_way.popleft().result())
        for part in on_the_way:
            keep(part.result())
    return None


with ThreadPoolExecutor(STREAMS) as parts, ThreadPoolExecutor(CONNECTIONS) as files:
    list(files.map(lambda entry: fetch(*entry), objects))
