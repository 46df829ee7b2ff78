"""One file on a web server."""
