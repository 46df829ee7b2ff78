"""Request bodies that are long, slow or produced on the way."""

import time

import pytest

from initializer.core.errors import SourceChanged
from initializer.http.request_body import RequestBody
from tests.support.proxy import FaultProxy, Reply


@pytest.fixture
def web():
    with FaultProxy(lambda _: Reply(body=b"ok")) as server:
        yield server


def test_streamed_and_other_requests_share_a_connection(connect, web):
    chunks, client = [b"a" * 200_000, b"", b"b", b"c" * 70_000], connect()
    whole = b"".join(chunks)
    streamed = RequestBody(len(whole), lambda: iter(chunks))
    sent = [("HEAD", None), ("PUT", streamed), ("POST", b"form"), ("PATCH", streamed), ("GET", None)]

    for method, body in sent:
        client.request(method, web.url, body=body).read()

    expected = [("HEAD", b""), ("PUT", whole), ("POST", b"form"), ("PATCH", whole), ("GET", b"")]
    assert [(request.method, request.body) for request in web.requests] == expected
    assert web.requests[1].headers["content-length"] == str(len(whole))


def test_the_read_timeout_does_not_run_while_the_body_goes_out(connect, web):
    def slowly():
        for _ in range(6):
            time.sleep(0.3)
            yield b"x" * 100_000

    response = connect(read_timeout=1).request("PUT", web.url, body=RequestBody(600_000, slowly))

    assert response.read() == b"ok"


def test_an_error_from_the_body_is_raised_as_it_is(connect, web, capfd):
    def broken():
        yield b"x"
        raise SourceChanged("the file changed")

    with pytest.raises(SourceChanged):
        connect().request("PUT", web.url, body=RequestBody(2, broken))

    assert capfd.readouterr().err == ""
