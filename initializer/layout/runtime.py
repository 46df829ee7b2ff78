"""Finds which libraries wrote a model's pickles, and compares them with the server's, as given by --runtime.

Each rule comes from dumping and loading with real releases, as tests/servers/test_releases.py does.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from initializer.core.errors import BadConfig
from initializer.core.manifest import Serialiser
from initializer.formats.kinds import LEGACY_XGBOOST
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import COMPRESSED_PICKLE_SUFFIXES, PICKLE_SUFFIXES, listed
from initializer.layout.recognition import Recognised
from initializer.layout.report import LoadReport

# The number of pickles to read, and their bytes in all. With --runtime the result decides the run, so more
# may be read.
_MAX_READ_TO_DESCRIBE = (8, 2**20)
_MAX_READ_TO_COMPARE = (64, 128 * 2**20)
# scikit-learn 0.22 put an underscore before these modules' names, and 0.24 removed the old ones.
RENAMED_MODULES = {
    "sklearn.cluster.k_means_": "sklearn.cluster._kmeans",
    "sklearn.decomposition.pca": "sklearn.decomposition._pca",
    "sklearn.ensemble.forest": "sklearn.ensemble._forest",
    "sklearn.ensemble.gradient_boosting": "sklearn.ensemble._gb",
    "sklearn.linear_model.base": "sklearn.linear_model._base",
    "sklearn.linear_model.logistic": "sklearn.linear_model._logistic",
    "sklearn.linear_model.ridge": "sklearn.linear_model._ridge",
    "sklearn.linear_model.stochastic_gradient": "sklearn.linear_model._stochastic_gradient",
    "sklearn.neighbors.classification": "sklearn.neighbors._classification",
    "sklearn.neural_network.multilayer_perceptron": "sklearn.neural_network._multilayer_perceptron",
    "sklearn.preprocessing.data": "sklearn.preprocessing._data",
    "sklearn.preprocessing.label": "sklearn.preprocessing._label",
    "sklearn.svm.classes": "sklearn.svm._classes",
    "sklearn.tree.tree": "sklearn.tree._classes",
}
_COMPARED_LIBRARIES = ("scikit-learn", "joblib", "numpy", "python")


class _Release(NamedTuple):
    """A library's version. A short one such as 1.26 stands for all of 1.26.x, and compares as all would."""

    text: str
    numbers: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "_Release | None":
        match = re.match(r"\d{1,9}(?:\.\d{1,9})*", text, re.ASCII)
        return cls(text, tuple(map(int, match[0].split(".")))) if match else None

    def before(self, *bound: int) -> bool:
        return self.numbers[: len(bound)] < bound[: len(self.numbers)]

    def since(self, *bound: int) -> bool:
        return (*self.numbers, 0, 0)[: len(bound)] >= bound

    def other_series_than(self, other: "_Release") -> bool:
        return any(a != b for a, b in zip(self.numbers[:2], other.numbers[:2], strict=False))


class _Conflict(NamedTuple):
    library: str
    # Completes "FILE ...".
    fact: str
    # What the server would need.
    needed: str


def check_serialisers(
    editor: LayoutEditor, found: Recognised, requirements: Sequence[str], report: LoadReport
) -> tuple[Serialiser, ...]:
    """Return what wrote each pickle, and report where that or `requirements` conflict with --runtime."""
    loaded = {path for path, formats in report.opened.items() if "pickle" in (formats or ())}
    serialisers = _read_serialisers(editor, found, loaded, report)
    if not loaded and not editor.settings.server:
        loaded = {found.path} if found.path in editor.files else {facts.path for facts in serialisers}
    if editor.settings.runtime and report.brings_libraries:
        message = "the model brings its own libraries, so the server's were not compared"
        report.note("runtime-unchecked", message)
    elif editor.settings.runtime:
        _compare_with_runtime(
            editor.settings.runtime,
            serialisers,
            requirements,
            report,
            loaded,
            has_booster=found.format == "xgboost",
        )
        if pin := parse_pins(editor.settings.runtime).get("xgboost"):
            _check_boosters(editor, report, found, pin)
    return serialisers


def _read_serialisers(
    editor: LayoutEditor, found: Recognised, loaded: set[str], report: LoadReport
) -> tuple[Serialiser, ...]:
    paths = sorted(loaded & editor.files.keys()) + (
        editor.model_files("pickle") if found.format == "pickle" else []
    )
    paths += (
        path for path in editor.relevant if path.endswith((*PICKLE_SUFFIXES, *COMPRESSED_PICKLE_SUFFIXES))
    )
    max_files, max_bytes = _MAX_READ_TO_COMPARE if editor.settings.runtime else _MAX_READ_TO_DESCRIBE
    paths = list(dict.fromkeys(paths))
    if editor.settings.runtime and len(paths) > max_files:
        report.note("partly-checked", f"{max_files} of {len(paths)} pickles were compared with the runtime")
    paths = [path for path in paths[:max_files] if editor.head(path) and editor.format_of(path) == "pickle"]
    if not paths:
        return ()
    from initializer.formats import pickles

    described = [pickles.describe(p, editor.files[p], editor.open, max_bytes // len(paths)) for p in paths]
    for serialiser, imports in described:
        if serialiser.path in loaded and editor.settings.server and found.format == "pickle":
            _check_imports(editor, report, serialiser.path, imports)
        if facts := _written_by(serialiser):
            report.note("written-by", f"{serialiser.path} was written with {facts}", path=serialiser.path)
    return tuple(serialiser for serialiser, _ in described)


def _check_imports(editor: LayoutEditor, report: LoadReport, path: str, imports: Sequence[str]) -> None:
    """Warn of imports that a server's stock image does not have. An image built on it may have them."""
    pins = parse_pins(editor.settings.runtime) if editor.settings.runtime else {}
    known = {name.replace("-", "_") for name in pins}
    names = [name[:100] for name in imports if name.partition(".")[0].lower() not in known]
    if names and not report.brings_libraries:
        message = f"{path} imports {listed(names)}, which the server's stock image is unlikely to have"
        fix = "install that in the server's image, and name it in --runtime (STORAGE_RUNTIME)."
        report.warn("needs-module", message, fix, path)


def _check_boosters(editor: LayoutEditor, report: LoadReport, found: Recognised, pin: _Release) -> None:
    """Check that the runtime's XGBoost reads the form in which each booster was saved."""
    loaded = [path for path, formats in report.opened.items() if "xgboost" in (formats or ())]
    for path in loaded or [found.path] * (found.format == "xgboost"):
        head = (editor.head(path) if path in editor.files else None) or b""
        if re.match(LEGACY_XGBOOST, head, re.DOTALL) and pin.since(3, 1):
            form, needed = "old binary format", "3.0 or earlier"
        elif re.match(rb"\{[iUIlL]", head) and pin.before(1, 6):
            form, needed = "UBJSON format", "1.6 or later"
        else:
            continue
        message = f"{path} is in XGBoost's {form}, which the runtime's xgboost {pin.text} cannot load"
        fix = f"serve it with xgboost {needed}, or load it there and save it again as model.json."
        report.error("runtime-mismatch", message, fix, path)


def parse_pins(text: str) -> dict[str, _Release]:
    """Parse --runtime into a version for each library, or raise BadConfig."""
    pins: dict[str, _Release] = {}
    for item in re.split(r"[,\s]+", re.sub(r"\s*==\s*", "==", text.strip(", \n"))):
        match = re.fullmatch(r"([A-Za-z0-9][\w.-]*)==(\d[\w.+*-]*)", item, re.ASCII)
        version = _Release.parse(match[2]) if match else None
        name = re.sub(r"[-_.]+", "-", match[1]).lower() if match else ""
        if not version or pins.setdefault("scikit-learn" if name == "sklearn" else name, version) != version:
            raise BadConfig(
                f"--runtime (STORAGE_RUNTIME) holds {item!r}",
                "give each library one version, as in scikit-learn==1.5.2,joblib==1.4.2,python==3.11.",
            )
    return pins


def _compare_with_runtime(
    runtime: str,
    serialisers: Sequence[Serialiser],
    requirements: Sequence[str],
    report: LoadReport,
    loaded: Collection[str],
    *,
    has_booster: bool,
) -> None:
    """Report each conflict: as an error in a file that is `loaded`, and as a warning in any other."""
    pins = parse_pins(runtime)
    for serialiser in serialisers:
        _check_file(serialiser, pins, report, is_loaded=serialiser.path in loaded)
    declared = {name: version for name, _, version in (line.partition("==") for line in requirements)}
    for name, pin in pins.items():
        if (version := _Release.parse(declared.get(name, ""))) and version.other_series_than(pin):
            message = f"the MLflow model declares {name} {version.text}, and the runtime has {pin.text}"
            report.warn("runtime-differs", message, "use the declared version, or log the model again.")
    compared = {*declared, *(_COMPARED_LIBRARIES if serialisers else ()), *["xgboost"] * has_booster}
    if unused := [name for name in pins if name not in compared]:
        report.note("runtime-unchecked", f"nothing in the model shows which {', '.join(unused)} it needs")


def _check_file(
    serialiser: Serialiser, pins: Mapping[str, _Release], report: LoadReport, *, is_loaded: bool
) -> None:
    path, add_finding = serialiser.path, report.error if is_loaded else report.warn
    conflicts = [*_format_conflicts(serialiser, pins), *_scikit_learn_conflicts(serialiser, pins)]
    for library, fact, needed in conflicts:
        message = f"{path} {fact}, which the runtime's {library} {pins[library].text} cannot load"
        fix = f"serve it with {library} {needed}, or save it again with the runtime's libraries."
        add_finding("runtime-mismatch", message, fix, path)
    if serialiser.compression and not (serialiser.pickle_protocol or serialiser.modules):
        message = f"{path} could not be read through its {serialiser.compression} compression"
        fix = "it is damaged or compressed at the highest level; load it once with the runtime's libraries."
        report.warn("runtime-unchecked", message, fix, path)
    settled = {conflict.library for conflict in conflicts}
    for library, fact, needed in _possible_conflicts(serialiser, pins):
        if library not in settled:
            message = f"{path} {fact}, and the runtime has {library} {pins[library].text}; it may not load"
            report.warn("runtime-differs", message, f"serve it with {library} {needed}.", path)


def _format_conflicts(serialiser: Serialiser, pins: Mapping[str, _Release]) -> Iterator[_Conflict]:
    joblib, numpy, python = pins.get("joblib"), pins.get("numpy"), pins.get("python")
    if joblib and serialiser.joblib == ">=1.2" and joblib.before(1, 2):
        yield _Conflict("joblib", "was written by joblib 1.2 or later", "1.2 or later")
    # NumPy 1.26.1 gained aliases for NumPy 2's modules, but never for the one that protocol 5 uses.
    bound = (2,) if "numpy._core.numeric" in serialiser.modules else (1, 26, 1)
    if numpy and serialiser.numpy == "2" and numpy.before(*bound):
        yield _Conflict("numpy", "was written by NumPy 2", "2")
    if python and serialiser.pickle_protocol == 5 and python.before(3, 8):
        yield _Conflict("python", "uses pickle protocol 5, from Python 3.8 or later", "3.8 or later")


def _scikit_learn_conflicts(serialiser: Serialiser, pins: Mapping[str, _Release]) -> Iterator[_Conflict]:
    if not (pin := pins.get("scikit-learn")):
        return
    written, modules = _Release.parse(serialiser.scikit_learn or ""), set(serialiser.modules)
    reasons = []
    if pin.before(0, 22):
        reasons += sorted(modules & {*RENAMED_MODULES.values()})
    if pin.since(0, 24):
        reasons += sorted(modules & RENAMED_MODULES.keys())
    if pin.since(0, 23) and serialiser.joblib == "bundled":
        reasons.append("sklearn.externals.joblib")
    if pin.since(1, 4):
        reasons += modules & {"sklearn.ensemble._gb_losses"}
    # Tree nodes gained a field in 1.3, and neither side reads the other's.
    if written and "sklearn.tree._tree" in modules:
        other_side = pin.since(1, 3) if written.before(1, 3) else pin.before(1, 3)
        reasons += ["its form of decision tree"] if other_side else []
    if reasons:
        release = written.text if written else "of another release"
        yield _Conflict("scikit-learn", f"was written by scikit-learn {release} with {reasons[0]}", release)


def _possible_conflicts(serialiser: Serialiser, pins: Mapping[str, _Release]) -> Iterator[_Conflict]:
    """Yield the differences with which some files load and some do not."""
    written = _Release.parse(serialiser.scikit_learn or "")
    if (pin := pins.get("scikit-learn")) and any(m.startswith("sklearn.") for m in serialiser.modules):
        if not written:
            yield _Conflict("scikit-learn", "shows no scikit-learn version", "at the version that trained it")
        elif written.other_series_than(pin):
            yield _Conflict("scikit-learn", f"was written by scikit-learn {written.text}", written.text)
        elif serialiser.joblib == "bundled":
            yield _Conflict("scikit-learn", "was written by sklearn.externals.joblib", "and that same module")
    if (pin := pins.get("numpy")) and serialiser.numpy == "2" and pin.before(2):
        yield _Conflict("numpy", "was written by NumPy 2", "2")


def _written_by(serialiser: Serialiser) -> str:
    facts = (
        ("scikit-learn {}", serialiser.scikit_learn),
        ("scikit-learn's own joblib" if serialiser.joblib == "bundled" else "joblib {}", serialiser.joblib),
        ("NumPy {}.x", serialiser.numpy),
        ("pickle protocol {}", serialiser.pickle_protocol),
        ("{} compression", serialiser.compression),
    )
    return ", ".join(form.format(value) for form, value in facts if value is not None)
