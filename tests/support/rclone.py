"""The real rclone, and the variables that define its remotes."""

from pathlib import Path

from tests.support import minio, tools


def rclone_program() -> Path:
    return tools.conda("rclone==1.73.3") / "bin/rclone"


def remote(name: str, **options: object) -> dict[str, str]:
    return {f"RCLONE_CONFIG_{name}_{option}".upper(): str(value) for option, value in options.items()}


def s3_remote(name: str, endpoint: str) -> dict[str, str]:
    keys = {"access_key_id": minio.ADMIN.access_key, "secret_access_key": minio.ADMIN.secret_key}
    return remote(name, type="s3", provider="Minio", env_auth="false", endpoint=endpoint, **keys)
