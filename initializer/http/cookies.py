"""Carries cookies along one chain of redirects. Few servers need it, so it is imported on first use."""

from email.message import Message
from http.cookiejar import CookieJar
from types import SimpleNamespace
from urllib.request import Request

from initializer.core.log import register_secret
from initializer.core.urls import Url
from initializer.http.origin import origin_of, target_of


class Cookies:
    """The cookies that the responses so far have set, each sent only to the hosts that it is for."""

    def __init__(self) -> None:
        self._jar = CookieJar()

    def keep(self, url: Url, set_cookies: list[str]) -> None:
        headers = Message()
        for value in set_cookies:
            headers["set-cookie"] = value
        self._jar.extract_cookies(SimpleNamespace(info=lambda: headers), _request(url))  # type: ignore[arg-type]
        for cookie in self._jar:
            register_secret(cookie.value)

    def added_to(self, url: Url, headers: dict[str, str]) -> dict[str, str]:
        self._jar.add_cookie_header(request := _request(url))
        cookies = "; ".join(filter(None, (headers.get("cookie"), request.get_header("Cookie"))))
        return headers | {"cookie": cookies} if cookies else headers


def _request(url: Url) -> Request:
    return Request(f"{origin_of(url)}{target_of(url)}")
