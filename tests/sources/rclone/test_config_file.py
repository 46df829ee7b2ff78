"""rclone.conf is read as the real rclone reads it."""

import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.sources.rclone.config import read_config_file
from tests.support import tools
from tests.support.command import tree
from tests.support.minio import ADMIN, Bucket
from tests.support.quick import quick
from tests.support.rclone import rclone_program

NAMES = st.sampled_from(
    ["type", "no-check-bucket", "a.b", "two words", "Type", "é", '"a=b"', "`a:b`", '"""c"""']
)
TEXT = st.text("ab =:;#[]'\"\\%é\t", max_size=8).filter(lambda text: '"""' not in text)
VALUES = st.builds(str.format, st.sampled_from(["{}", "{}", "`{}`", '"""{}"""', "`{}` rest"]), TEXT)
OPTIONS = st.builds(
    "{}{}{}{}".format, st.sampled_from(["", "  "]), NAMES, st.sampled_from(["=", " = ", ": "]), VALUES
)
LINES = st.lists(st.one_of(OPTIONS, OPTIONS, st.sampled_from(["", "# a = b", " ; [c]"])), max_size=5)


def read(folder: Path, text: str) -> dict:
    (folder / "rclone.conf").write_bytes(text.encode())
    return dict(read_config_file(Environment({"RCLONE_CONFIG": str(folder / "rclone.conf")})))


def test_generated_sections_are_read_as_rclone_reads_them(tmp_path: Path) -> None:
    sections = []

    @settings(derandomize=True, max_examples=200, database=None)
    @given(LINES, st.sampled_from(["\n", "\r\n"]))
    def collect(lines: list[str], end: str) -> None:
        sections.append(end.join([f"[ remote {len(sections)}]", "type = s3", *lines, ""]))

    collect()
    ours = read(tmp_path, "\ufeff" + "".join(sections))

    assert ours == json.loads(
        tools.call(rclone_program(), "config", "dump", "--config", tmp_path / "rclone.conf")
    )


def test_any_text_is_read_or_its_line_is_named(tmp_path: Path) -> None:
    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.text('[]=:"`#a \n\r\0', max_size=20))
    def check(text: str) -> None:
        try:
            assert all(
                isinstance(value, str) for part in read(tmp_path, text).values() for value in part.values()
            )
        except BadConfig as error:
            assert error.cause.startswith("line ")

    check()


def test_dashed_keys_and_a_quoted_region_work(bucket: Bucket, tmp_path: Path, dest: Path) -> None:
    bucket.put({"m/a": b"1"})
    (tmp_path / "rclone.conf").write_text(
        f"""
        [unused]
        no-check-bucket = true
        [store]
        type = s3
        no-check-bucket = true
        region = "eu-west-1"
        endpoint = {bucket.minio.url}
        access_key_id = {ADMIN.access_key}
        secret_access_key = {ADMIN.secret_key}
        """
    )

    quick(f"store:{bucket.name}/m", dest, {"RCLONE_CONFIG": tmp_path / "rclone.conf"}).ok()

    assert tree(dest) == {"a": b"1"}
