"""TensorFlow Serving with --model_base_path, which serves the highest of the numbered directories."""

import re

from initializer.core.manifest import Model
from initializer.core.paths import join
from initializer.layout.arrange import lift, model_name
from initializer.layout.editor import LayoutEditor
from initializer.layout.mount import path_in_mount
from initializer.layout.names import SAVED_MODEL, directory_of, is_number, listed, name_of
from initializer.layout.recognition import saved_model_bases
from initializer.layout.report import LoadReport, report_broken_reference, report_missing
from initializer.servers.base import Server

# What a version may hold, in the order that the server prefers, and each file's format.
_GRAPHS = {"saved_model.pb": ("savedmodel",), "saved_model.pbtxt": (), "model.tflite": ("tflite",)}
_CONFIG_SUFFIXES = (".config", ".conf", ".cfg", ".pbtxt", ".txt")


class TensorFlowServing(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        if path := _server_config(editor):
            report.unchecked(path, "it chooses the models and their versions by the server's own paths")
            _check_base_paths(editor, report, path)
            return
        if not (versions := _versions(editor)):
            wanted = "numbered version directory, such as 1/, around the SavedModel"
            report_missing(editor, report, "", wanted, editor.named(*_GRAPHS))
            return
        *older, latest = versions
        numbers = tuple(sorted({int(name) for name in versions}))
        report.models.append(
            Model(
                name=model_name(editor, editor.tree.name_hint),
                path=".",
                versions_present=numbers,
                versions_served=numbers[-1:],
                version_policy="latest:1",
            )
        )
        _open_version(editor, report, latest)
        for name in older:
            report.ignores(name)
        if len(numbers) > 1:
            report.warn(
                "unserved-versions",
                f"TensorFlow Serving will serve version {numbers[-1]} and not {listed(numbers[:-1])}",
                "to serve them all, give the server a --model_config_file with a model_version_policy.",
            )

    def arrange(self, editor: LayoutEditor) -> None:
        if _server_config(editor):
            return
        lite = [directory_of(path) for path in editor.named("model.tflite")]
        bases = saved_model_bases(editor) or [directory_of(f) if is_number(name_of(f)) else f for f in lite]
        lift(editor, bases, "SavedModels")
        if _graph(editor, "") and not any(_graph(editor, name) for name in _versions(editor)):
            editor.move_directory("", "1", "TensorFlow Serving needs a numbered version directory")


def _open_version(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    if not (name := _graph(editor, directory)):
        near = [path for path in editor.named(*SAVED_MODEL) if path.startswith(f"{directory}/")]
        report_missing(editor, report, directory, " or ".join(SAVED_MODEL), near)
        return
    path = join(directory, name)
    report.opens(path, *_GRAPHS[name])
    if name == "saved_model.pb":
        check_tags(editor, report, path)
    if name == "model.tflite":
        fix = "start the server with --prefer_tflite_model."
        report.note(
            "needs-server-option", f"{path} is a TFLite model, with no SavedModel beside it", fix, path
        )


def check_tags(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    """Check for the graph that a server loads unless it is told otherwise: the one tagged `serve` alone."""
    from initializer.formats.tensorflow import graph_tags

    graphs = graph_tags(path, editor.files[path], editor.open)
    if graphs and {"serve"} not in graphs:
        found = listed([f"[{listed(sorted(tag[:50] for tag in tags))}]" for tags in graphs])
        # A tag such as gpu or tpu beside it is meant for a server that is given those tags.
        add_finding = report.warn if any("serve" in tags for tags in graphs) else report.error
        message = f"the server loads the graph whose only tag is serve, and {path} has the tags {found}"
        add_finding(
            "no-serve-tag", message, "export it with tags=['serve'], as tf.saved_model.save does.", path
        )


def _check_base_paths(editor: LayoutEditor, report: LoadReport, config: str) -> None:
    """Check that each base_path inside DEST exists. With a version at the top, the file may be unused."""
    text = (editor.read_config(config) or b"").decode(errors="replace")
    for named in re.findall(r"""^[^#\n]*?\bbase_path\s*:\s*["']([^"'\\\n]+)["']""", text, re.MULTILINE):
        directory = path_in_mount(editor, named)
        if directory and not editor.is_directory(directory) and not _versions(editor):
            report_broken_reference(report, config, directory[:300])


def _server_config(editor: LayoutEditor) -> str | None:
    """Find a file for --model_config_file, which replaces the rule of one model and its highest version."""
    names = [name for name in editor.files_in("") if name.endswith(_CONFIG_SUFFIXES)]
    return next((name for name in names[:16] if b"model_config_list" in (editor.head(name) or b"")), None)


def _versions(editor: LayoutEditor) -> list[str]:
    """Return the names of the version directories, from lowest to highest."""
    return sorted(filter(is_number, editor.directories_in("")), key=int)


def _graph(editor: LayoutEditor, directory: str) -> str | None:
    return next((name for name in _GRAPHS if join(directory, name) in editor.files), None)
