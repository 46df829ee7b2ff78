"""One folder of a Triton repository, as Triton reads it."""

import re
from functools import cached_property

from initializer.core.paths import join
from initializer.layouts.draft import Draft
from initializer.layouts.formats import triton_config
from initializer.layouts.formats.triton_config import Config, InvalidConfig
from initializer.layouts.names import TRITON_FILES

CONFIG = "config.pbtxt"
# By platform: its backend and its file.
_PLATFORMS = {
    "tensorflow_savedmodel": ("tensorflow", "model.savedmodel"),
    "tensorflow_graphdef": ("tensorflow", "model.graphdef"),
    "tensorrt_plan": ("tensorrt", "model.plan"),
    "onnxruntime_onnx": ("onnxruntime", "model.onnx"),
    "pytorch_libtorch": ("pytorch", "model.pt"),
    "torch_aoti": ("pytorch", "model.pt2"),
    "ensemble": ("ensemble", ""),
}


class TritonModel:
    def __init__(self, draft: Draft, folder: str) -> None:
        self._draft = draft
        self.folder = folder
        self.config_path = join(folder, CONFIG)
        self.has_config = self.config_path in draft.files
        self.fault: str | None = None
        # None if there is a config.pbtxt and we do not know what it says.
        self.config: Config | None = None if self.has_config else Config()
        if (content := draft.config(self.config_path)) is not None:
            try:
                self.config = triton_config.parse(content)
            except InvalidConfig as error:
                self.fault = str(error)

    @cached_property
    def versions(self) -> dict[int, str]:
        """Folders by version. Triton passes over 01, and takes 1_old for version 1."""
        names = self._draft.folders_in(self.folder)
        matches = (re.match(r"0$|[1-9][0-9]{0,17}(?![0-9])", name) for name in names)
        return {number: join(self.folder, str(number)) for number in sorted(int(m[0]) for m in matches if m)}

    @cached_property
    def backend(self) -> str | None:
        config = self.config or Config()
        if config.backend or config.platform:
            return config.backend or _PLATFORMS.get(config.platform, (config.platform,))[0]
        if config.default_model_filename:
            return TRITON_FILES.get(config.default_model_filename)
        # Triton guesses from the first folder by name alone, whether or not it is a version.
        for first in self._draft.folders_in(self.folder)[:1]:
            for name, backend in TRITON_FILES.items():
                if self._draft.exists(join(self.folder, f"{first}/{name}")):
                    return backend
        return self.folder.partition(".")[2] or None

    @property
    def file_names(self) -> tuple[str, ...]:
        """A version needs one of these. Empty where we do not know the backend's rules."""
        config = self.config
        if config is None or config.finds_its_own_files or self.backend not in TRITON_FILES.values():
            return ()
        if config.runtime or (self.backend == "python" and config.platform):
            return ()
        if config.default_model_filename:
            return (config.default_model_filename,)
        if self.backend == "openvino":
            # It also reads other frameworks' files.
            return ("model.xml", "model.onnx", "model.saved_model", "model.pdmodel", "model.tflite")
        if self.backend == "pytorch" and config.platform != "torch_aoti":
            return ("model.pt", "model.pt2", "model.py")
        if config.platform in _PLATFORMS:
            return (_PLATFORMS[config.platform][1],)
        return tuple(name for name, backend in TRITON_FILES.items() if backend == self.backend)

    def lacks_file(self, version_folder: str) -> bool:
        names = self.file_names
        return bool(names) and not any(self._draft.exists(join(version_folder, name)) for name in names)
