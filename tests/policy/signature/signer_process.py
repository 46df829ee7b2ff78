"""Runs in model-signing's own environment and signs once for each line of JSON, to pay its import once."""

import contextlib
import json
import sys

import model_signing
from model_signing._cli import main


def sign_through_api(model, key, signature, method, **options):
    hashing = getattr(model_signing.hashing.Config(), f"use_{method}_serialization")(**options)
    config = model_signing.signing.Config().use_elliptic_key_signer(private_key=key)
    config.set_hashing_config(hashing).sign(model, signature)


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            if isinstance(request, list):
                main(request, standalone_mode=False)
            else:
                sign_through_api(**request)
        print("signed", flush=True)
