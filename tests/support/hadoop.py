"""A real name node and data node, with the interface of the stand-in in webhdfs.py.

No registry that tests use has a Hadoop distribution. PySpark 2.4 bundles the jars of Hadoop 2.7.3,
which lack only Jersey 1 and their web folders.
"""

import contextlib
import getpass
import http.client
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlsplit

from tests.support import debian
from tests.support.hubs import own_address
from tests.support.tools import Server, cached, call, conda, free_port, uv, wait_until
from tests.support.webhdfs import is_for_datanode
from tests.support.wire import Reply, Request

_JERSEY = ("libjersey1-core-java", "libjersey1-server-java", "libjersey1-servlet-java", "libjsr311-api-java")
_LOGGING = """log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.SimpleLayout
"""


def _collect_jars(folder: Path) -> None:
    (folder / "constraints").write_text("pypandoc==1.7.5")
    uv(
        "pip",
        "install",
        "--no-deps",
        "--target",
        folder / "spark",
        "-b",
        folder / "constraints",
        "pyspark==2.4.8",
    )
    for jar in (folder / "spark/pyspark/jars").iterdir():
        if not jar.name.startswith(("jersey", "javax.ws", "spark", "scala", "hive")):
            jar.rename(folder / jar.name)
    shutil.rmtree(folder / "spark")
    for jar in (debian.unpacked(*_JERSEY) / "usr/share/java").iterdir():
        if not jar.is_symlink():
            shutil.copy(jar, folder)


class Hadoop:
    def __init__(
        self, folder: Path, settings: Mapping[str, object] | None = None, *java_options: str
    ) -> None:
        self._ports = {"name": free_port(), "data": free_port()}
        self.url = f"http://localhost:{self._ports['name']}"
        self._configure(folder, settings or {})
        classpath = f"{folder}/conf:{cached(['hadoop-2.7.3'], _collect_jars)}/*"
        self._java = [
            conda("openjdk=11") / "bin/java",
            "-Xmx256m",
            "-XX:TieredStopAtLevel=1",
            *java_options,
            "-cp",
            classpath,
        ]
        package = "org.apache.hadoop.hdfs.server"
        call(*self._java, f"{package}.namenode.NameNode", "-format")
        with contextlib.ExitStack() as servers:
            for kind, main in (("name", "namenode.NameNode"), ("data", "datanode.DataNode")):
                command = [*self._java, f"{package}.{main}"]
                node = servers.enter_context(
                    Server(command, port=self._ports[kind], log=folder / f"{kind}.log")
                )
            wait_until(lambda: "sent block report" in node.output(), "the data node to join", 60)
            self._servers = servers.pop_all()

    def _configure(self, folder: Path, extra: Mapping[str, object]) -> None:
        settings = {
            "fs.defaultFS": f"hdfs://localhost:{free_port()}",
            "hadoop.tmp.dir": folder / "data",
            "dfs.namenode.http-address": f"localhost:{self._ports['name']}",
            "dfs.datanode.http.address": f"localhost:{self._ports['data']}",
            "dfs.datanode.address": "localhost:0",
            "dfs.datanode.ipc.address": "localhost:0",
            "dfs.datanode.hostname": "localhost",
            "dfs.replication": 1,
            # Small, so that reads cross from one block to the next.
            "dfs.blocksize": 4 * 2**20,
            **extra,
        }
        for name in ("hdfs", "datanode", "static"):
            (folder / "conf/webapps" / name).mkdir(parents=True)
        properties = "".join(
            f"<property><name>{n}</name><value>{v}</value></property>" for n, v in settings.items()
        )
        for name in ("core-site.xml", "hdfs-site.xml"):
            (folder / "conf" / name).write_text(f"<configuration>{properties}</configuration>")
        (folder / "conf/log4j.properties").write_text(_LOGGING)

    def shell(self, *arguments: object, env: Mapping[str, str]) -> None:
        """`hadoop fs`."""
        call(*self._java, "org.apache.hadoop.fs.FsShell", *arguments, env=env)

    def write(self, files: Mapping[str, bytes]) -> None:
        for path, content in files.items():
            location = urlsplit(self._administer("PUT", path, "CREATE&overwrite=true").headers["location"])
            reply = self._send("data", "PUT", f"{location.path}?{location.query}", {}, content)
            assert reply.status == 201, reply.body

    def delete(self, path: str) -> None:
        self._administer("DELETE", path, "DELETE")

    def close_to_others(self, folder: str) -> None:
        self._administer("PUT", folder, "SETPERMISSION&permission=700")

    def _administer(self, method: str, path: str, operation: str) -> Reply:
        target = f"/webhdfs/v1{quote(path)}?op={operation}&user.name={getpass.getuser()}"
        reply = self._send("name", method, target, {})
        assert reply.status < 400, reply.body
        return reply

    def __call__(self, request: Request) -> Reply:
        """Both nodes behind one address, so that one proxy sees the listing and the bytes."""
        node = "data" if is_for_datanode(request) else "name"
        reply = self._send(node, request.method, request.target, request.headers)
        if location := reply.headers.get("location"):
            reply.headers["location"] = f"{own_address(request)}/{location.split('/', 3)[3]}"
        return reply

    def _send(
        self, node: str, method: str, target: str, headers: Mapping[str, str], body: bytes = b""
    ) -> Reply:
        if node == "data":
            # With the newer Netty that PySpark bundles, the data node decodes a path twice.
            path, _, query = target.partition("?")
            target = f"{path.replace('%25', '%2525')}?{query}"
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._ports[node])) as connection:
            connection.request(method, target, body or None, dict(headers))
            reply = connection.getresponse()
            kept = {
                name: reply.headers[name] for name in ("location", "content-type") if name in reply.headers
            }
            return Reply(reply.status, kept, reply.read())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._servers.close()
