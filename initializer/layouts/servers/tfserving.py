"""TensorFlow Serving with --model_base_path: numbered folders, of which it serves the highest."""

from initializer.core.layout import Model
from initializer.layouts.arranging import lift, model_name
from initializer.layouts.draft import Draft
from initializer.layouts.missing import report_missing
from initializer.layouts.names import SAVED_MODEL, is_number, listed
from initializer.layouts.recognition import saved_model_bases
from initializer.layouts.shards import incomplete_series
from initializer.layouts.verdict import Verdict


def arrange(draft: Draft) -> None:
    lift(draft, saved_model_bases(draft), "SavedModels")
    if _is_saved_model(draft, "") and not any(_is_saved_model(draft, name) for name in _versions(draft)):
        draft.move_folder("", "1", "TensorFlow Serving needs a numbered version folder")


def check(draft: Draft, verdict: Verdict) -> None:
    if not (versions := _versions(draft)):
        wanted = "numbered version folder, such as 1/, around the SavedModel"
        report_missing(draft, verdict, "", wanted, draft.named(*SAVED_MODEL))
        return
    latest, numbers = versions[-1], tuple(sorted({int(name) for name in versions}))
    name = model_name(draft, draft.tree.name_hint)
    verdict.models.append(
        Model(
            name=name,
            path=".",
            versions_present=numbers,
            versions_served=numbers[-1:],
            version_policy="latest:1",
        )
    )
    if not _is_saved_model(draft, latest):
        near = [path for path in draft.named(*SAVED_MODEL) if path.startswith(f"{latest}/")]
        report_missing(draft, verdict, latest, " or ".join(SAVED_MODEL), near)
    _check_variables(draft, verdict, f"{latest}/variables")
    if len(numbers) > 1:
        verdict.warn(
            "unserved-versions",
            f"TensorFlow Serving will serve version {numbers[-1]} and not {listed(numbers[:-1])}",
            "to serve them all, give the server a --model_config_file with a model_version_policy.",
        )


def _versions(draft: Draft) -> list[str]:
    return sorted(filter(is_number, draft.folders_in("")), key=int)


def _is_saved_model(draft: Draft, folder: str) -> bool:
    return not set(SAVED_MODEL).isdisjoint(draft.files_in(folder))


def _check_variables(draft: Draft, verdict: Verdict, folder: str) -> None:
    names, fix = draft.files_in(folder), "upload the SavedModel's whole folder."
    has_data = any(name.startswith("variables.data-") for name in names)
    if has_data != ("variables.index" in names):
        missing = "variables.index" if has_data else "variables.data-* file"
        verdict.error("missing-file", f"{folder}/ has no {missing}", fix, folder)
    for message in incomplete_series([f"{folder}/{name}" for name in names]):
        verdict.error("missing-shard", message, fix, folder)
