"""Seldon Core 1's SKLEARN_SERVER and XGBOOST_SERVER, which each open a file with a fixed name."""

from initializer.layout.arrange import lift_model_file, loadable_name, rename
from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport, open_first
from initializer.servers.base import Server


class _SeldonServer(Server):
    format: str
    # In the order that the server tries them.
    names: tuple[str, ...]

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        report.file = open_first(editor, report, "", self.names, self.format)

    def arrange(self, editor: LayoutEditor) -> None:
        if path := lift_model_file(editor, self.format, names=self.names):
            rename(editor, path, loadable_name(editor, path, self.format, self.names))


class SeldonSklearn(_SeldonServer):
    format = "pickle"
    names = ("model.joblib",)


class SeldonXGBoost(_SeldonServer):
    format = "xgboost"
    names = ("model.json", "model.bst")
