"""The names that `--pickles known` admits. known.txt lists each one, since whole modules hold gadgets."""

import functools
from importlib import resources

from initializer.formats.pickles.values import Import

# The same code under the names that older releases, and pickle protocols before 3, give it.
_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "numpy.core._multiarray_umath": "numpy._core._multiarray_umath",
    "numpy.matrixlib.defmatrix": "numpy",
    "sklearn.externals.joblib.numpy_pickle": "joblib.numpy_pickle",
}


def is_known(imported: Import) -> bool:
    # TorchScript's name for the classes that an archive defines. It is not a Python module.
    if imported.module.partition(".")[0] == "__torch__":
        return True
    return Import(_RENAMED.get(imported.module, imported.module), imported.name) in known_imports()


@functools.cache
def known_imports() -> frozenset[Import]:
    names, module = set(), ""
    for line in resources.files(__package__).joinpath("known.txt").read_text().splitlines():
        for word in line.partition("#")[0].split():
            if word.endswith(":"):
                module = word.removesuffix(":")
            else:
                names.add(Import(module, word))
    return frozenset(names)
