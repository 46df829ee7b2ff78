"""Answers an AdmissionReview. Pods hold secrets, so nothing of one is logged, not even why it is refused."""

import asyncio
import base64
import contextlib
import json
import os
import traceback
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from initializer import admission
from initializer.admission.names import ADMITTED
from initializer.commands.cluster.client import NAMESPACE_NAME
from initializer.commands.webhook.namespaces import NamespaceReader
from initializer.commands.webhook.state import WebhookState
from initializer.core.errors import InitializerError
from initializer.core.log import human_size, log, printable

# The API server takes an object of up to 3 MiB.
MAX_REVIEW_BYTES = 4 * 2**20
# Larger reviews are answered one at a time, to bound memory. A usual one is a twentieth of this.
_LARGE_REVIEW_BYTES = 2**18
_READ_SECONDS = 5.0
_ENVELOPE = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}

Object = dict[str, Any]


class Reviewer:
    """The handler of /mutate. Without `namespaces`, a pod's namespace counts as having no annotations."""

    def __init__(self, state: WebhookState, namespaces: NamespaceReader | None) -> None:
        self._state = state
        self._namespaces = namespaces
        self._large_reviews = asyncio.Lock()

    async def handle(self, http: web.Request) -> web.Response:
        size = http.content_length
        is_large = size is None or _LARGE_REVIEW_BYTES < size <= MAX_REVIEW_BYTES
        with self._state.seconds.time():
            async with self._large_reviews if is_large else contextlib.nullcontext():
                try:
                    request = _parse(await _read(http))
                except _Malformed as error:
                    self._state.reviews.labels("malformed").inc()
                    return web.Response(status=error.status, text=f"{error}\n")
                response = await self._answer(request)
        result = "admitted" if response["allowed"] else "refused"
        self._state.reviews.labels(result).inc()
        log.debug("%s the review %.64s", result, request["uid"])
        return web.json_response(_ENVELOPE | {"response": {"uid": request["uid"], **response}})

    async def _answer(self, request: Object) -> Object:
        if _is_not_ours(request):
            return {"allowed": True}
        pod, settings = request.get("object"), self._state.settings
        if not isinstance(pod, dict) or not isinstance(pod.get("metadata", {}), dict):
            return _refusal("the review's request.object is not a pod", code=400)
        mistake = self._state.failures.get("settings")
        if not settings:
            return _refusal(str(mistake), code=500)
        metadata = pod.setdefault("metadata", {})
        name = metadata["namespace"] = request.get("namespace") or metadata.get("namespace") or "default"
        if not isinstance(name, str) or not NAMESPACE_NAME.fullmatch(name):
            return _refusal("the review's request.namespace is not the name of a namespace", code=400)
        try:
            namespace = await self._namespace_of(pod, name)
        except InitializerError as error:
            return _refusal(f"the namespace may hold a pin or other options, and we {error}", code=503)
        warnings = [str(mistake)] if mistake else []
        try:
            decision = admission.review(pod, namespace, settings)
            if decision.refusal is not None:
                return _refusal(decision.refusal, warnings=warnings)
            return _admission(decision.patch, [*warnings, *decision.warnings])
        except Exception as error:
            failure = self._internal_error("review", error)
            if admission.is_pinned(pod, namespace, settings):
                return _refusal(str(failure), code=500)
            return _admission(
                _without_stamp(pod), [*warnings, f"the pod is left as it is after an {failure}"]
            )

    async def _namespace_of(self, pod: Object, name: str) -> Object | None:
        if not self._namespaces or not admission.is_model_pod(pod):
            return None
        try:
            namespace = await self._namespaces.read(name)
        except InitializerError as error:
            self._state.failed("namespace", error)
            raise
        except Exception as error:
            raise InitializerError(f"met an {self._internal_error('namespace', error)}") from None
        self._state.succeeded("namespace")
        return namespace

    def _internal_error(self, step: str, error: Exception) -> InitializerError:
        """Report a bug by its type and place, as its message may quote the pod."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        failure = InitializerError(f"internal error: {type(error).__name__} at {place}", "please report it.")
        self._state.failed(step, failure)
        return failure


class _Malformed(Exception):
    """The body is no review, so there is no uid to answer to."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


async def _read(http: web.Request) -> bytes:
    try:
        if (http.content_length or 0) <= MAX_REVIEW_BYTES:
            async with asyncio.timeout(_READ_SECONDS):
                return await http.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except TimeoutError:
        raise _Malformed(f"the review did not arrive within {_READ_SECONDS:.0f} s", 408) from None
    except (web.RequestPayloadError, OSError):
        raise _Malformed("the review was cut short") from None
    raise _Malformed(f"the review is larger than {human_size(MAX_REVIEW_BYTES)}", 413)


def _parse(body: bytes) -> Object:
    """Return the review's request, which has a uid."""
    try:
        review = json.loads(body)
    except (ValueError, RecursionError):
        raise _Malformed("the body is not JSON") from None
    if not isinstance(review, dict) or any(review.get(key) != value for key, value in _ENVELOPE.items()):
        raise _Malformed(f"the body is not an AdmissionReview of {_ENVELOPE['apiVersion']}")
    request = review.get("request")
    if not isinstance(request, dict) or not isinstance(request.get("uid"), str):
        raise _Malformed("the review has no request with a uid")
    return request


def _is_not_ours(request: Object) -> bool:
    """Return whether the request says that it is for something other than creating a pod."""
    kind = request.get("kind")
    return bool(
        request.get("operation") in ("UPDATE", "DELETE", "CONNECT")
        or request.get("subResource")
        or (isinstance(kind, dict) and (kind.get("group") or kind.get("kind", "Pod") != "Pod"))
    )


def _without_stamp(pod: Object) -> list[Object]:
    """Return the patch after which nothing takes the pod for one that we have decided on."""
    annotations = pod["metadata"].get("annotations")
    if not isinstance(annotations, dict) or ADMITTED not in annotations:
        return []
    return [{"op": "remove", "path": f"/metadata/annotations/{ADMITTED.replace('/', '~1')}"}]


def _admission(patch: Sequence[Object], warnings: Sequence[str]) -> Object:
    response: Object = {"allowed": True, **_warnings(warnings)}
    if patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
    return response


def _refusal(message: str, code: int = 403, warnings: Sequence[str] = ()) -> Object:
    return {"allowed": False, "status": {"code": code, "message": message}, **_warnings(warnings)}


def _warnings(texts: Sequence[str]) -> Object:
    # The API server drops a warning that holds a control character.
    return {"warnings": [*map(printable, texts)]} if texts else {}
