"""Everything that touches a destination."""
