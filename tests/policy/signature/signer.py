"""The `model-signing` package's own signer."""

import json
import subprocess
from pathlib import Path
from typing import Any, Self

from tests.policy.signature.keys import Identity
from tests.support import tools

# model-signing imports certifi and pyOpenSSL without declaring them.
PINS = ("model-signing==1.1.1", "sigstore==4.6.0", "certifi==2026.10.19.post1", "pyopenssl==26.5.1")


class Signer:
    """Each method returns the signature's path: `model.sig` in the model, unless `signature` is given."""

    def __init__(self) -> None:
        python = tools.python_env(*PINS) / "bin/python"
        self._process = subprocess.Popen(
            [python, "-P", Path(__file__).with_name("signer_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def with_key(self, model: Path, who: Identity, *options: object, signature: Path | None = None) -> Path:
        return self._command("key", model, who, options, signature)

    def with_certificate(self, model: Path, who: Identity, *chain: Identity) -> Path:
        options = ["--signing_certificate", who.certificate]
        for issuer in chain:
            options += ["--certificate_chain", issuer.certificate]
        return self._command("certificate", model, who, options, None)

    def with_hashing(self, model: Path, who: Identity, method: str, **options: Any) -> Path:
        """Shards and other hashes, which only the package's API offers."""
        signature = model / "model.sig"
        self._ask({"model": model, "key": who.private, "signature": signature, "method": method, **options})
        return signature

    def _command(self, kind: str, model: Path, who: Identity, options: Any, signature: Path | None) -> Path:
        signature = signature or model / "model.sig"
        self._ask(["sign", kind, model, "--private_key", who.private, "--signature", signature, *options])
        return signature

    def _ask(self, request: object) -> None:
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "signed\n", "model-signing failed; see its stderr"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
