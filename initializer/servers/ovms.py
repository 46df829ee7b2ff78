"""OpenVINO Model Server with --model_path, which serves the highest numbered directory that it can load."""

from functools import partial

from initializer.core.manifest import Model
from initializer.core.paths import join
from initializer.layout.arrange import lift, model_name
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, is_clutter, is_number, listed, name_of
from initializer.layout.report import LoadReport, check_server, report_missing
from initializer.servers.base import Server

# The suffixes of a version's files, in the order that the server tries them, and the first file's formats.
_MODELS = {
    (".xml", ".bin"): ("openvino",),
    (".onnx",): ("onnx",),
    (".pdmodel", ".pdiparams"): (),
    (".pb",): (),
    (".tflite",): ("tflite",),
}
_GRAPH_SUFFIXES = tuple(suffixes[0] for suffixes in _MODELS)
# With one of these the server runs a pipeline, such as an LLM's, which names its own files.
_PIPELINES = ("graph.pbtxt", "1/graph.pbtxt", "model_index.json")
_WANTED = ".xml with its .bin, .onnx, .pdmodel with its .pdiparams, .pb or .tflite file"
_MAX_TRIED_VERSIONS = 16


class OpenVinoModelServer(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        if path := _pipeline(editor):
            report.unchecked(path, "the server runs a pipeline that chooses its own files")
        elif versions := _versions(editor):
            _check_versions(editor, report, versions)
        else:
            report_missing(editor, report, "", "version directory numbered 1 or higher", _graphs(editor))
        # The server may load a version that something else put in DEST.
        if any(
            name.endswith("/") and is_number(name[:-1]) and int(name[:-1]) for name in editor.tree.foreign
        ):
            report.findings = report.as_warnings()

    def arrange(self, editor: LayoutEditor) -> None:
        if _pipeline(editor):
            return
        directories = set(map(directory_of, _graphs(editor)))
        lift(editor, {directory_of(d) if is_number(name_of(d)) else d for d in directories}, "models")
        if _pipeline(editor) or any(_model_files(editor, name)[0] for name in _versions(editor)):
            return
        if directory := next((f"{d}/" for d in ("0", "") if _model_files(editor, d)[0]), None):
            editor.move_directory(directory[:-1], "1", "the server needs a version numbered 1 or higher")


def _pipeline(editor: LayoutEditor) -> str | None:
    names = editor.visible_in("")
    # The server infers a pipeline from a Hugging Face configuration beside weights that it can read.
    if "config.json" in names and any(name.startswith("openvino_") for name in names):
        return "config.json"
    found = (path for path in _PIPELINES if path in editor.files or path in names)
    return next(found, None) or next((name for name in names if name.endswith(".gguf")), None)


def _versions(editor: LayoutEditor) -> list[str]:
    """Return the names of the version directories, highest first. The server does not find 01/ as 1/."""
    names = (name for name in editor.directories_in("") if is_number(name) and not name.startswith("0"))
    return sorted(names, key=int, reverse=True)


def _graphs(editor: LayoutEditor) -> list[str]:
    paths = {directory_of(path) for path in editor.files if path.endswith(_GRAPH_SUFFIXES)}
    found = (path for directory in sorted(paths) for path in _model_files(editor, directory)[0])
    return [path for path in found if not is_clutter(path)]


def _model_files(editor: LayoutEditor, directory: str) -> tuple[list[str], tuple[str, ...]]:
    """Return the files of which the server opens whichever it lists first, and their formats."""
    names = editor.files_in(directory)
    for suffixes, formats in _MODELS.items():
        if all(any(name.endswith(suffix) for name in names) for suffix in suffixes):
            return [join(directory, name) for name in names if name.endswith(suffixes[0])], formats
    return [], ()


def _check_versions(editor: LayoutEditor, report: LoadReport, versions: list[str]) -> None:
    """Try the versions from the highest down, as the server falls back on the next if one fails."""
    failures: list[LoadReport] = []
    for served in versions:
        trial = LoadReport()
        if len(failures) < _MAX_TRIED_VERSIONS:
            trial = check_server(editor, partial(_open_version, directory=served))
        if not trial.errors:
            break
        failures.append(trial)
    else:
        report.adopt(failures[0])
        return
    report.adopt(trial)
    report.findings += (finding for failure in failures for finding in failure.as_warnings())
    report.ignored.update(versions[len(failures) + 1 :])
    numbers = tuple(sorted(map(int, versions)))
    report.models.append(
        Model(
            name=model_name(editor, editor.tree.name_hint),
            path=".",
            versions_present=numbers,
            versions_served=(int(served),),
            version_policy="latest:1",
        )
    )
    if others := [number for number in numbers if number != int(served)]:
        report.warn(
            "unserved-versions",
            f"OpenVINO Model Server will serve version {served} and not {listed(others)}",
            "to serve every version that loads, give the server --model_version_policy '{\"all\": {}}'.",
        )


def _open_version(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    paths, formats = _model_files(editor, directory)
    if not paths:
        report_missing(editor, report, directory, _WANTED)
    elif len(paths) > 1:
        message = f"the server will load whichever of {listed(paths)} it lists first"
        report.warn(
            "ambiguous", message, "remove all but the model, or leave them out with STORAGE_IGNORE_PATTERNS."
        )
    else:
        report.opens(paths[0], *(("savedmodel",) if name_of(paths[0]) == "saved_model.pb" else formats))
