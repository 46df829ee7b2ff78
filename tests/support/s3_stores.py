"""Real Garage and SeaweedFS, each as one node on loopback. They are used as `Minio` is."""

import json
from pathlib import Path

from tests.support import tools
from tests.support.minio import S3Server, User


class Garage(S3Server):
    admin = User("GK" + "0123456789abcdef01234567", "5f0c1e00" * 8)
    region = "garage"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        rpc, config = f"127.0.0.1:{tools.free_port()}", folder / "garage.toml"
        config.write_text(
            f"""
            metadata_dir = "{folder}/meta"
            data_dir = "{folder}/data"
            db_engine = "sqlite"
            replication_factor = 1
            compression_level = "none"
            rpc_bind_addr = "{rpc}"
            rpc_public_addr = "{rpc}"
            rpc_secret = "{"0" * 64}"

            [s3_api]
            s3_region = "{self.region}"
            api_bind_addr = "{self.address}"
            """
        )
        garage = [tools.conda("garage==2.2.0") / "bin/garage", "--config", config]
        self.server = tools.Server([*garage, "server"], port=self.port, log=folder / "garage.log")
        try:
            node = tools.call(*garage, "node", "id", "--quiet").partition("@")[0]
            tools.call(*garage, "layout", "assign", "--zone", "here", "--capacity", "4G", node)
            tools.call(*garage, "layout", "apply", "--version", "1")
            tools.call(*garage, "key", "import", "--yes", *self.admin)
            tools.call(*garage, "key", "allow", "--create-bucket", self.admin.access_key)
        except BaseException:
            self.server.stop()
            raise

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        return super().env(endpoint) | {"AWS_DEFAULT_REGION": self.region}


class SeaweedFs(S3Server):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        keys = {"accessKey": self.admin.access_key, "secretKey": self.admin.secret_key}
        identity = {"name": "admin", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            "dir": folder / "data",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.config": folder / "s3.json",
        }
        # Each bucket takes volumes of its own.
        options |= {"master.volumeSizeLimitMB": 64, "volume.max": 2000, "master.telemetry": "false"}
        options |= {"s3.port": self.port, "s3.port.iceberg": 0, "s3.port.grpc": tools.free_port()}
        for part in ("master", "volume", "filer"):
            options |= {f"{part}.port": tools.free_port(), f"{part}.port.grpc": tools.free_port()}
        weed = tools.conda("seaweedfs==4.18") / "bin/weed"
        self.server = tools.Server(
            [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())],
            port=self.port,
            log=folder / "seaweedfs.log",
            cwd=folder,
            ready=self.is_ready,
        )
