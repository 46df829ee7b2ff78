"""KFServing's PyTorch server, which imports a class from the only .py file and loads model.pt into it."""

import ast
import re
import sys
from collections.abc import Iterator

from initializer.formats.python_source import is_too_long, top_level
from initializer.layout.arrange import lift_model_file, rename
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import listed
from initializer.layout.report import LoadReport, open_first
from initializer.servers.base import Server

_WEIGHTS = "model.pt"
_DEFAULT_CLASS = "PyTorchModel"
# The server puts the model's directory last on sys.path, so these would be imported in the file's place.
_TAKEN_MODULES = {
    *sys.stdlib_module_names,
    "torch",
    "torchvision",
    "numpy",
    "kserve",
    "kfserving",
    "pytorchserver",
}


class PyTorchServer(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        open_first(editor, report, "", [_WEIGHTS], "pytorch")
        if _WEIGHTS in editor.files and editor.format_of(_WEIGHTS) == "torchscript":
            message = f"{_WEIGHTS} is in the torchscript format, and the server needs a state dict"
            report.error(
                "wrong-format", message, "save it with torch.save(model.state_dict(), ...).", _WEIGHTS
            )
        sources = [name for name in editor.visible_in("") if name.endswith(".py")]
        if not sources:
            fix = f"upload the file that defines the model's class beside {_WEIGHTS}."
            report.error("no-class-file", "there is no .py file with the model's class", fix)
        elif len(sources) > 1:
            fix = "keep only the one with the model's class; STORAGE_IGNORE_PATTERNS leaves the others out."
            report.error("ambiguous", f"the server allows one .py file, and there are {listed(sources)}", fix)
        elif problem := _import_problem(sources[0]):
            fix = f"rename it to {_importable_name(sources[0])}."
            report.error("bad-module-name", f"{sources[0]} cannot be imported: {problem}", fix, sources[0])
        elif (source := editor.read_config(sources[0])) is not None:
            _check_class(editor, report, sources[0], source)

    def arrange(self, editor: LayoutEditor) -> None:
        if path := lift_model_file(editor, "pytorch", names=[_WEIGHTS]):
            rename(editor, path, _WEIGHTS)
        sources = [name for name in editor.files_in("") if name.endswith(".py")]
        if len(sources) == 1 and (problem := _import_problem(sources[0])):
            editor.move({sources[0]: _importable_name(sources[0])}, problem)


def _import_problem(name: str) -> str | None:
    """Say why the server could not import a file of this name, or return None if it could."""
    module = name.split(".")[0].replace("-", "_")
    if not module:
        return "a name that starts with a dot gives 'Empty module name'"
    if f"{module}.py" != name:
        return f"the server would look for {module}.py"
    return f"the server would import its own {module} module" if module in _TAKEN_MODULES else None


def _importable_name(name: str) -> str:
    module = re.sub(r"\W+", "_", name.removesuffix(".py")).strip("_") or "model"
    return f"{module}_model.py" if module in _TAKEN_MODULES else f"{module}.py"


def _check_class(editor: LayoutEditor, report: LoadReport, path: str, source: bytes) -> None:
    wanted = editor.settings.model_class
    if source:
        report.opens(path)
    if is_too_long(source):
        report.unchecked(path, "it is too long to parse")
        return
    try:
        statements = list(top_level(source))
    except SyntaxError as error:
        # This server's Python is older than ours, so no newer syntax can be the cause.
        line = f" (line {error.lineno})" if error.lineno else ""
        report.error("invalid-class-file", f"{path} is not valid Python{line}", "correct it.", path)
        return
    classes = [node.name for node in statements if isinstance(node, ast.ClassDef)]
    # The server only calls the name, so a function, an import or an assignment serves as well.
    bound = {name for node in statements for name in _bound_names(node)}
    defines = f"{path} defines {listed(classes) or 'no class'}"
    if (wanted or _DEFAULT_CLASS) in bound or (wanted and "*" in bound):
        return
    if wanted or not classes:
        fix = "define the model's class at the top level of that file, and give its name as --model-class."
        report.error("no-class", f"{defines}, and the server needs {wanted or _DEFAULT_CLASS}", fix, path)
    else:
        fix = (
            "set modelClassName on the predictor, and --model-class (STORAGE_MODEL_CLASS) to have it checked."
        )
        add_finding = report.warn if editor.settings.server else report.note
        add_finding("class-name", f"{defines}, and the server's default is {_DEFAULT_CLASS}", fix, path)


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
