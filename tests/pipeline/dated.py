"""Uploads that MinIO dates in the past, as it does for objects that it replicates."""

from datetime import UTC, datetime, timedelta

from tests.layout.samples import safetensors, shard_index

DAY = 86_400


def put_earlier(bucket, files, seconds_ago, prefix="m"):
    date = (datetime.now(UTC) - timedelta(seconds=seconds_ago)).isoformat()
    events = bucket.minio.client.meta.events

    def add_date(params, **_):
        params["headers"]["x-minio-source-mtime"] = date

    events.register("before-call.s3.PutObject", add_date)
    try:
        bucket.put(files, prefix)
    finally:
        events.unregister("before-call.s3.PutObject", add_date)


def weights(version):
    return safetensors()[:-1] + bytes([version])


def shards(version, count=3):
    return {f"model-{n:05}-of-{count:05}.safetensors": weights(version) for n in range(1, count + 1)}


def sharded_model(version, count=3):
    files = shards(version, count)
    config = b'{"model_type": "bert", "vocab_size": 1}'
    return {
        "config.json": config,
        **files,
        "model.safetensors.index.json": shard_index(*files),
        "vocab.txt": b"a",
    }
