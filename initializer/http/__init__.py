"""The HTTP client that the sources share, on pycurl."""
