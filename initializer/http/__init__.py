"""HTTP for every source, through libcurl."""
