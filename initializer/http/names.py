"""To be deleted once sources/s3/uri.py no longer calls it."""


def look_up_early(*_: object) -> None:
    pass
