"""Recognises what people paste in place of a URI, and works out the URI that they mean.

It is asked only after an address has failed, and its result is only shown. So what is fetched, and what the
allowed sources judge, is always the address that was given.
"""

import base64
import contextlib
import os
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, unquote_plus

from initializer.core.errors import InitializerError, UnknownSource
from initializer.core.urls import INVISIBLE, QUOTES, Url
from initializer.sources.hadoop import from_hadoop
from initializer.sources.registry import SOURCES

_Match = re.Match[str]


class Suggestion(NamedTuple):
    """What is wrong with an address, and how to write it."""

    # Follows "the address", as in "is an ARN".
    reason: str
    uri: str
    # What else the URI needs, such as a variable.
    along_with: str = ""


_Rule = Callable[[_Match], Suggestion | None]
_RULES: list[tuple[re.Pattern[str], _Rule]] = []

_REST = r"(?:[?#].*)?"
_REPOSITORY = r"(?P<name>[\w.-]+/[\w.-]+)"
# On Amazon a bucket's name is either in the host or first in the path.
_S3_OBJECT = r"(?:(?P<bucket>[\w.-]+)\.)?s3(?:[.-][\w.-]+)?\.amazonaws\.com(?:\.cn)?(?:/(?P<key>[^?#]*))?"
_SIGNED = re.compile(r"[?&]([\w-]*signature|sig)=", re.I)
_SCHEME_SYNONYMS = {
    **dict.fromkeys(("minio", "aws"), "s3"),
    **dict.fromkeys(("gcs", "gcp"), "gs"),
    **dict.fromkeys(("huggingface", "hub"), "hf"),
    **dict.fromkeys(("docker", "oras"), "oci"),
    "ms": "modelscope",
}
_WINDOWS_PATH = re.compile(rf"[{QUOTES}{INVISIBLE}]*((file:/*)?[a-z]:[\\/]|\\\\\w)", re.I)
_UNEXPANDED = re.compile(r"\$\(\w+\)|\$\{\w+\}|\{\{[^{}]+\}\}|^\$\w+")
_BUCKET_AND_KEY = re.compile(r"[\w-][\w.-]+(/.*)?")
_MAX_CORRECTIONS = 4


def explain(error: InitializerError, url: Url) -> None:
    """Add to `error`, with which `url` failed, what is wrong with the address and how to write it."""
    text = url.reveal()
    may_be_remote = url.scheme not in _known_schemes() and re.match(r":?[\w.+@ -]+[,:]", text)
    if os.path.lexists(text) or (may_be_remote and not isinstance(error, UnknownSource)):
        return
    if _WINDOWS_PATH.match(text):
        error.restate(
            f"{url} is a path on Windows",
            "mount that directory into the container, and give its path there, such as /models.",
        )
    elif reference := _UNEXPANDED.search(str(url)):
        error.restate(
            f"{error.cause}; the address holds {reference[0]}, which was not expanded",
            "define that variable, or write its value in the address.",
        )
    elif found := suggestion_for(text):
        shown = Url(found.uri)
        hidden = "the credentials or the query that it has now" if shown.secrets else ""
        needs = " and ".join(filter(None, (found.along_with, hidden)))
        fix = f"write it as {shown}" + (f", with {needs}." if needs else ".")
        # What a server said, or an rclone remote that is missing, may still be the real cause.
        if url.scheme or found.reason == _RCLONE_OR_SLASHES:
            error.restate(f"{error.cause}; the address {found.reason}", f"{fix} Otherwise, {error.fix}")
        else:
            error.restate(f"{url} {found.reason}", fix)
    elif not url.scheme and _BUCKET_AND_KEY.fullmatch(text):
        hub = f" or hf://{url}" if text.count("/") == 1 else ""
        error.restate(
            f"{error.cause}; with no scheme, {url} is a local path",
            f"if it is in a store, write it as s3://{url}, gs://{url}{hub}. Otherwise, {error.fix}",
        )


def suggestion_for(text: str) -> Suggestion | None:
    """Return the URI that `text` stands for. A page's address with no scheme takes two corrections."""
    found: list[Suggestion] = []
    while len(found) < _MAX_CORRECTIONS and (one := _correction_of(text)):
        found.append(one)
        text = one.uri
    if not found:
        return None
    needs = " and ".join(one.along_with for one in found if one.along_with)
    return Suggestion(" and ".join(dict.fromkeys(one.reason for one in found)), text, needs)


def _correction_of(text: str) -> Suggestion | None:
    for pattern, rule in _RULES:
        if (match := pattern.fullmatch(text)) and (found := rule(match)) and found.uri != text:
            return found
    return None


def _rule(pattern: str) -> Callable[[_Rule], _Rule]:
    """Register a function for the addresses that match the whole pattern. The first with a result wins.

    Of two decorators on one function, the lower is tried first.
    """

    def register(rule: _Rule) -> _Rule:
        _RULES.append((re.compile(pattern, re.I | re.DOTALL), rule))
        return rule

    return register


def _known_schemes() -> list[str]:
    return [scheme for spec in SOURCES for scheme in spec.schemes if scheme]


def _join(*parts: str | None) -> str:
    return "/".join(filter(None, parts))


def _parameters(match: _Match) -> dict[str, str]:
    return dict(parse_qsl(match.string.partition("?")[2].partition("#")[0]))


def _pin(name: str, versions: Iterable[str | None]) -> str:
    """Return the query for the version that a page shows, as the URI must not name the latest instead."""
    return next((f"?{name}={quote(version, safe=':')}" for version in versions if version), "")


def _only(path: str | None, *, is_directory: bool) -> str:
    """Return the setting that selects one path in a repository."""
    path = unquote(path or "").strip("/")
    return path and f"STORAGE_ALLOW_PATTERNS={path}{'/' if is_directory else ''}"


# Stray characters.


@_rule(rf".*?([{INVISIBLE}\r\n\t]).*")
def _invisible_character(match: _Match) -> Suggestion:
    cleaned = re.sub(rf"[{INVISIBLE}\r\n\t]", "", match.string)
    return Suggestion(f"holds the invisible character U+{ord(match[1]):04X}", cleaned)


@_rule(rf"[{QUOTES}].*|.*[{QUOTES}]")
def _stray_quote(match: _Match) -> Suggestion:
    return Suggestion("has a stray quote", match.string.strip(f"{QUOTES} "))


@_rule(r"(\w+://[^\s/]+/\S+) +(/\S+|--\S.*)")
def _two_arguments(match: _Match) -> Suggestion:
    return Suggestion("holds the next argument too", match[1], "what follows it in arguments of their own")


@_rule(r"([a-z][\w+-]*\s*:\s*//[^?]*)(.*)")
def _stray_space(match: _Match) -> Suggestion:
    cleaned = re.sub(r"\s+(?=[/:])|(?<=[/:])\s+", "", match[1]).replace("\xa0", " ")
    return Suggestion("has a stray space", cleaned + match[2])


@_rule(r"([a-z][\w+-]+:[/\\][^?]*|\.{0,2}[\w./-]*\\[^?:]*)(.*)")
def _backslashes(match: _Match) -> Suggestion:
    return Suggestion("has backslashes", match[1].replace("\\", "/") + match[2])


# Amazon S3 and MinIO.


@_rule(
    r"https?://[\w.-]*console\.(?:aws\.amazon\.com|amazonaws[\w-]*\.(?:cn|com))"
    rf"/s3/(?:buckets|object)/(?P<bucket>[\w.-]+)/?(?P<key>[^?#]*){_REST}"
)
def _amazon_console(match: _Match) -> Suggestion:
    given = _parameters(match)
    path = _join(match["bucket"], given.get("prefix") or unquote(match["key"]))
    return Suggestion(
        "is a page of Amazon's console", f"s3://{path}{_pin('versionId', [given.get('versionId')])}"
    )


@_rule(rf"(?P<scheme>https?|s3|s3://https?)://{_S3_OBJECT}{_REST}")
def _amazon_host(match: _Match) -> Suggestion | None:
    path = _join(match["bucket"], unquote_plus(match["key"] or ""))
    # Triton's form, with Amazon's endpoint before the bucket, is right as it is.
    if not path or _SIGNED.search(match.string) or ("/" in match["scheme"] and not match["bucket"]):
        return None
    is_web = match["scheme"].lower().startswith("http")
    reason = (
        "is a web address, for which no AWS credentials are used" if is_web else "holds Amazon's host name"
    )
    return Suggestion(reason, f"s3://{path}{_pin('versionId', [_parameters(match).get('versionId')])}")


@_rule(r"(?:s3://)?arn:aws[\w-]*:s3:::(.+?)(?:/\*)?")
def _bucket_arn(match: _Match) -> Suggestion:
    return Suggestion("is an ARN", f"s3://{match[1]}")


@_rule(r"(arn:aws[\w-]*:s3:[\w-]*:\d+:accesspoint[:/][\w.-]+)(?:/object(?=/))?(.*)")
def _access_point_arn(match: _Match) -> Suggestion:
    return Suggestion("is an ARN", f"s3://{match[1]}{match[2]}")


@_rule(rf"https?://(?![^/]*\.google\.com)[^/]+(?:/[\w-]+)*?/browser/([\w.-]+)/?([^?#]*){_REST}")
def _minio_console(match: _Match) -> Suggestion:
    key = unquote(match[2])
    # Older releases of the console write the key in base64.
    with contextlib.suppress(ValueError):
        decoded = base64.b64decode(key, validate=True).decode("ascii")
        key = decoded if decoded.isprintable() and re.search("[/.]", decoded) else key
    endpoint = "AWS_ENDPOINT_URL set to MinIO's API, usually on port 9000"
    return Suggestion("looks like a page of MinIO's console", f"s3://{_join(match[1], key)}", endpoint)


# Google Cloud Storage.


@_rule(r"https?://console\.(?:cloud|developers)\.google\.com/storage/browser/(?:_details/)?([^?#;]+).*")
def _google_console(match: _Match) -> Suggestion:
    return Suggestion("is a page of Google's console", f"gs://{unquote(match[1])}")


@_rule(
    r"https?://(?:(?P<bucket>[\w.-]+)\.)?storage\.(?:googleapis|(?:mtls\.)?cloud\.google)\.com"
    rf"/(?!(?:download/)?storage/v1/)(?P<key>[^?#]+){_REST}"
)
def _google_host(match: _Match) -> Suggestion | None:
    path = _join(match["bucket"], unquote(match["key"]))
    uri = f"gs://{path}{_pin('generation', [_parameters(match).get('generation')])}"
    reason = "is a web address, for which no Google credentials are used"
    return None if _SIGNED.search(match.string) else Suggestion(reason, uri)


# Azure Storage, and Hadoop's names for it.


@_rule(
    r"https?://[\w.]*portal\.azure\.com/.*?/(?P<page>\w+)(?:/[~\w]+/\w+)?/storageAccountId/[^/]*"
    r"%2FstorageAccounts%2F(?P<account>\w+)/path/(?P<path>[^/]+)(?:.*/versionId/(?P<version>[^/]+))?.*"
)
def _azure_portal(match: _Match) -> Suggestion:
    host = f"{match['account']}.{'file' if match['page'].startswith('File') else 'blob'}.core.windows.net"
    version = _pin("versionid", [unquote(match["version"] or "")])
    return Suggestion(
        "is a page of Azure's portal",
        f"https://{host}/{quote(unquote(match['path']), safe='/$')}",
        version and f"{version[1:]} as its query",
    )


@_rule(r"https?://(\w+)\.dfs\.(core\..*)")
def _data_lake_host(match: _Match) -> Suggestion:
    return Suggestion("names Data Lake's endpoint", f"https://{match[1]}.blob.{match[2]}")


@_rule(r"(?:s3[an]|wasbs?|abfss?)://.*")
def _hadoop(match: _Match) -> Suggestion | None:
    url = from_hadoop(Url(match.string))
    return Suggestion("is in Hadoop's form", url.reveal()) if url else None


@_rule(r"(?:az|azure|wasbs?|abfss?)://([^@]+)")
def _azure_without_account(match: _Match) -> Suggestion:
    has_host = ".core." in match[1].partition("/")[0]
    uri = f"https://{'' if has_host else 'ACCOUNT.blob.core.windows.net/'}{match[1]}"
    return Suggestion("is another tool's name for Azure Storage", uri)


# Hubs, git hosts and MLflow.

_HUB_PAGE = (
    rf"(?!(?:datasets|spaces|api|docs|collections)/){_REPOSITORY}"
    r"(?:/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>refs/\w+/\w+|[^/?#]+)(?:/(?P<path>[^?#]*))?)?/?"
)


def _on_hub(reason: str, scheme: str, match: _Match, *, is_directory: bool) -> Suggestion:
    revision = unquote(match["revision"] or "")
    uri = f"{scheme}://{match['name']}" + (f":{revision}" if revision else "")
    return Suggestion(reason, uri, _only(match["path"], is_directory=is_directory))


@_rule(rf"https?://(?:www\.)?(?:huggingface\.co|hf\.co|hf-mirror\.com)/{_HUB_PAGE}{_REST}")
def _hub_page(match: _Match) -> Suggestion:
    is_link = match["view"] in ("resolve", "raw")
    reason = "is a web address, for which HF_TOKEN is not used" if is_link else "is a page of the Hub"
    return _on_hub(reason, "hf", match, is_directory=match["view"] == "tree")


@_rule(
    r"hf://(?:models/(?=[^/:]+/[^/:]))?(?!(?:datasets|spaces)/)"
    rf"{_REPOSITORY}(?:@(?P<revision>refs/\w+/\w+|[^/]+))?(?:/(?P<path>[^:]*))?"
)
@_rule(rf"hf://(?:models/(?=[^/:]+/[^/:]))?{_HUB_PAGE}")
def _hub_path(match: _Match) -> Suggestion | None:
    if not (match["revision"] or match["path"] or match.start("name") > len("hf://")):
        return None
    is_directory = "." not in (match["path"] or "").rpartition("/")[2]
    return _on_hub("is in another tool's form", "hf", match, is_directory=is_directory)


@_rule(
    rf"https?://(?:www\.)?modelscope\.(?:cn|ai)/models/{_REPOSITORY}"
    rf"(?:/(?P<view>file/view|tree|resolve)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]*))?|/summary|/files)?/?{_REST}"
)
def _modelscope_page(match: _Match) -> Suggestion:
    return _on_hub("is a page of ModelScope", "modelscope", match, is_directory=match["view"] == "tree")


@_rule(rf"(https?://(?:www\.)?github\.com/[\w.-]+/[\w.-]+|https?://[^?#]+/-)/blob/([^?#]+){_REST}")
def _git_file_page(match: _Match) -> Suggestion:
    return Suggestion("is the page about a file", f"{match[1]}/raw/{match[2]}")


@_rule(
    r"(?P<root>https?://(?:www\.)?git(?:hub|lab)\.com/[\w.-]+/[\w.-]+|https?://[^?#]+?(?=/-/))(?<!\.git)"
    rf"(?:(?:/-)?/(?:tree|commit)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]*))?)?/?{_REST}"
)
def _git_page(match: _Match) -> Suggestion:
    uri = f"{match['root']}.git" + (f"#{match['revision']}" if match["revision"] else "")
    return Suggestion("is a repository's page", uri, _only(match["path"], is_directory=True))


@_rule(r"(?:(?:git\+)?ssh://(?:\w+@)?|git://|git@)([\w.-]+)(?::\d+(?=/))?[:/]([^#]+?)(?:\.git)?/?(#.*)?")
def _git_over_ssh(match: _Match) -> Suggestion:
    return Suggestion("is not git's HTTP address", f"https://{match[1]}/{match[2]}.git{match[3] or ''}")


@_rule(r"git(?:\+|::)(https?://.+?)(?:\.git)?(?:[@#]([^/@]+))?")
def _git_for_pip(match: _Match) -> Suggestion:
    return Suggestion("is in another tool's form", f"{match[1]}.git" + (f"#{match[2]}" if match[2] else ""))


@_rule(
    r"(?P<server>https?://[^#]+?)/?#/(?:models/(?P<name>[^/?]+)(?:/versions/(?P<version>\d+))?"
    r"|experiments/\w+/models/(?P<logged>m-\w+)[^?]*"
    r"|experiments/\w+/runs/(?P<run>\w+)(?:/artifact(?:s|Path)/(?P<path>[^?]+)|/[\w-]+)?)/?(?:\?.*)?"
)
def _mlflow_page(match: _Match) -> Suggestion:
    if match["run"]:
        uri = f"runs:/{_join(match['run'], unquote(match['path'] or ''))}"
    else:
        uri = f"models:/{match['logged'] or _join(unquote(match['name']), match['version'] or 'latest')}"
    return Suggestion("is a page of MLflow", uri, f"MLFLOW_TRACKING_URI={Url(match['server'])}")


# Schemes that are missing, doubled or misspelled.

_RCLONE_OR_SLASHES = "lacks the // after its scheme"


@_rule(r"(?:s3|gs|hf|modelscope|oci|https?)://((?:s3|gs|hf|modelscope|oci)://.*)")
@_rule(r"(?:gs|hf|modelscope|https?)://(https?://.*)")
def _two_schemes(match: _Match) -> Suggestion:
    return Suggestion("has two schemes", match[1])


@_rule(r"(s3|gs|hf|modelscope|oci|https?)(?::(?!/)|;?//)(.+)")
def _broken_separator(match: _Match) -> Suggestion:
    reason = _RCLONE_OR_SLASHES if match.string[len(match[1])] == ":" else "lacks the colon after its scheme"
    return Suggestion(reason, f"{match[1]}://{match[2]}")


@_rule(r"([a-z][\w+-]+)://(.*)")
def _other_scheme(match: _Match) -> Suggestion | None:
    scheme, known = match[1].lower(), _known_schemes()
    near = (
        [_SCHEME_SYNONYMS[scheme]] if scheme in _SCHEME_SYNONYMS else get_close_matches(scheme, known, 1, 0.8)
    )
    if scheme in known or not near:
        return None
    return Suggestion(f"has the unknown scheme {scheme}", f"{near[0]}://{match[2]}")


@_rule(
    r"(?:[\w-]+\.)+[a-z]+(?::\d+)?/[\w./-]+(?::[\w.-]+|@sha256:\w+)|(?:docker|ghcr|quay|nvcr)\.io/[\w./-]+"
)
def _image_without_scheme(match: _Match) -> Suggestion:
    return Suggestion("has no scheme", f"oci://{match.string}")


@_rule(r"(?:[^/@]+@)?(?:[\w-]+\.)+(?:com|net|org|io|co|cn|ai|dev)(?::\d+)?/.*")
def _host_without_scheme(match: _Match) -> Suggestion:
    return Suggestion("has no scheme", f"https://{match.string}")
