"""http.client's response, with its headers read into a dict.

The standard one hands them to the e-mail parser, which is the largest single cost of a small file.
"""

import http.client

_MOST_FIELDS = 200
_LONGEST_LINE = 2**16
_NO_BODY = (204, 304)


class Reply(http.client.HTTPResponse):
    # Names are in lower case, and a repeated header's values are joined by commas.
    fields: dict[str, str]

    def begin(self) -> None:
        self.status = 100
        while self.status < 200:
            version, self.status, self.reason = self._read_status()  # type: ignore[attr-defined]
            self.fields = self._read_fields()
        connection = self.fields.get("connection", "").lower()
        self.will_close = "keep-alive" not in connection if version == "HTTP/1.0" else "close" in connection
        self.chunked = self.fields.get("transfer-encoding", "").lower() == "chunked"
        self.chunk_left = None
        if self.status in _NO_BODY or self._method == "HEAD":  # type: ignore[attr-defined]
            self.length, self.chunked = 0, False
        elif not self.chunked and "content-length" in self.fields:
            lengths = {length.strip() for length in self.fields["content-length"].split(",")}
            if len(lengths) > 1 or not (length := lengths.pop()).isdecimal():
                raise http.client.HTTPException("Content-Length is not one number")
            self.length = int(length)
        else:
            self.length = None
            self.will_close |= not self.chunked

    def _read_fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        name = ""
        for _ in range(_MOST_FIELDS):
            line = self.fp.readline(_LONGEST_LINE).decode("latin-1")
            if not line.endswith("\n"):
                raise http.client.IncompleteRead(b"")
            if line in ("\r\n", "\n"):
                return fields
            if line[0] in " \t" and name:
                fields[name] += f" {line.strip()}"
            else:
                written, _colon, value = line.partition(":")
                name = written.strip().lower()
                fields[name] = f"{fields[name]}, {value.strip()}" if name in fields else value.strip()
        raise http.client.HTTPException("too many headers")
