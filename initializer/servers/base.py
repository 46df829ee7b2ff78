"""The base class of every model server's rules, and the requests that reload a running server."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote

from initializer.core.manifest import Layout, Manifest
from initializer.core.settings import Settings
from initializer.layout.editor import LayoutEditor
from initializer.layout.recognition import Recognised
from initializer.layout.report import LoadReport

# Sends a GET for a path to the running server, and returns its parsed response, or None after any failure.
GetJson = Callable[[str], object]


class ReloadRequest(NamedTuple):
    """A POST with a JSON body, which `watch` sends to the address in --notify."""

    # Appended to that address.
    path: str
    body: dict[str, object]


class ReloadRequests:
    """How `watch` makes a running server load and unload models.

    The defaults are the model repository API of the Open Inference Protocol, which Triton and MLServer share.
    """

    # Logged as a warning when DEST changes and none of the server's models does.
    unchanged_warning = ""

    def model_directories(self, manifest: Manifest, default_name: str) -> dict[str, str]:
        """Return the directory of each model in DEST, by the model's name. "" is DEST itself."""
        directories: dict[str, str] = {}
        for model in manifest.layout.models:
            # MLServer's versions of one model are in several directories, and one request loads them all.
            directories[model.name] = "" if model.path == "." or model.name in directories else model.path
        return directories or {default_name: ""}

    def load(self, name: str, directory: str) -> ReloadRequest:
        """Return the request that loads or reloads a model. `directory` is absolute."""
        return ReloadRequest(f"/v2/repository/models/{quote(name, safe='')}/load", {})

    def load_steps(self, name: str, directory: str, get_json: GetJson) -> Sequence[ReloadRequest]:
        """Return the requests that load or reload a model in this server as it is now, to be sent in turn."""
        return [self.load(name, directory)]

    def unload(self, name: str) -> ReloadRequest:
        return ReloadRequest(f"/v2/repository/models/{quote(name, safe='')}/unload", {})

    def loaded_models(self, get_json: GetJson) -> Collection[object] | None:
        """Ask the server for the names of its loaded models, or return None if they are not known.

        Only a server that loses its models when it restarts needs this. Most read DEST when they start.
        """
        return None


class Server:
    """The rules of one model server. A subclass overrides `check`, and whatever else its server needs.

    The rules change no file: they record findings in a LoadReport, and planned changes in a LayoutEditor.
    """

    # None if the server has no API for reloading. `watch` then sends its plain notification.
    reload_requests: ReloadRequests | None = None
    # Set if the server may load every target of a run, and not just one: the format of such a target.
    target_format: str | None = None

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        """Follow the server's loader through the files, and record what it opens or fails to find.

        The caller validates the content of each opened file. A file that cannot be read, as during `plan`,
        is not an error.
        """

    def arrange(self, editor: LayoutEditor) -> None:
        """Change a model that does not load so that it does. Raise CannotArrange if that is ambiguous."""

    def check_options(self, settings: Settings) -> None:
        """Raise BadConfig if one of this server's options is set wrongly, whichever server is named."""

    def apply_options(self, editor: LayoutEditor) -> None:
        """Add what the options ask for, or what a store cannot hold. This runs even if the model loads."""

    def apply_options_in_place(self, editor: LayoutEditor) -> None:
        """Like `apply_options`, for a run that names no server, and in which nothing may therefore move.

        This runs if one of the server's options is set, or if the tree holds its `config_file`.
        """

    def claims(self, found: Recognised) -> bool:
        """Whether a tree that holds this server's `config_file` is meant for no other server."""
        return False

    def is_configured_by_us(self, settings: Settings) -> bool:
        """Whether the options ask us to write the configuration that tells the server what to load."""
        return False

    def takes_as_adapters(self, files: Collection[str]) -> bool:
        """Whether the running server adds these files to a base model that it has from elsewhere."""
        return False

    def competing_files(self, others: Iterable[str], ours: Collection[str], layout: Layout) -> Iterable[str]:
        """Return those of `others` that the server would pick up by their suffix and load as a model.

        Both lists hold paths from one directory of DEST: `ours` were delivered, and `others` were not.
        """
        return ()
