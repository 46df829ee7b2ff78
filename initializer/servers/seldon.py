"""Seldon Core 1's SKLEARN_SERVER and XGBOOST_SERVER, which open a file of a fixed name."""

from dataclasses import dataclass

from initializer.layout.arrange import booster_name, lift_model_file, rename
from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport, open_first


@dataclass(frozen=True)
class SeldonServer:
    format: str
    # In the order that the server tries them.
    names: tuple[str, ...]

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        report.file = open_first(editor, report, "", self.names, self.format)

    def arrange(self, editor: LayoutEditor) -> None:
        path = lift_model_file(editor, self.format, names=self.names)
        if path and path not in self.names:
            rename(editor, path, booster_name(editor, path) if self.format == "xgboost" else self.names[0])


SKLEARN = SeldonServer("pickle", ("model.joblib",))
XGBOOST = SeldonServer("xgboost", ("model.json", "model.bst"))
