"""Advice about a source on a volume works when it is followed."""

import os
import shutil
from pathlib import Path

from tests.advice.scenes import MODEL, Row, Scene, local_scene
from tests.support.command import COMMAND, Exit, published, run, write_tree


def test_a_directory_on_windows_is_named_by_its_mount(tmp_path: Path) -> None:
    broken, followed = {"SRC": r"C:\models\iris"}, {"SRC": "$tmp/model"}

    local_scene(tmp_path).follow(Row(Exit.BAD_CONFIG, "give its path there", broken, followed, None))


def test_a_link_out_of_a_claim_is_replaced_by_the_files(tmp_path: Path) -> None:
    def link(scene: Scene) -> None:
        write_tree(scene.tmp / "claim", {})
        (scene.tmp / "claim/m").symlink_to(scene.tmp / "model")

    def copy(scene: Scene) -> None:
        (scene.tmp / "claim/m").unlink()
        shutil.copytree(scene.tmp / "model", scene.tmp / "claim/m")

    claim = {"SRC": "pvc://claim/m", "STORAGE_PVC_MOUNT": "$tmp/claim", "STORAGE_COMPAT": "rclone"}
    advice = "put the files themselves on the claim"

    local_scene(tmp_path).follow(Row(Exit.UNSAFE_CONTENT, advice, claim | {"DO": link}, {"DO": copy}, None))


def test_a_file_is_made_readable(tmp_path: Path, dest: Path) -> None:
    # Root reads any file until it gives up these capabilities.
    plain = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    model = write_tree(tmp_path / "model", MODEL)
    (model / "notes.txt").chmod(0)
    run(model, dest, command=[*plain, *COMMAND]).fails(Exit.DENIED, f"make it readable by UID {os.getuid()}")

    (model / "notes.txt").chmod(0o400)
    run(model, dest, command=[*plain, *COMMAND]).ok()

    assert published(dest) == MODEL
