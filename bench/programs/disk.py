"""`disk.py DEST COUNT SIZE`: only the SDK's start-up, and writing and syncing as many bytes as a model has.

Nothing is fetched or hashed, and the disk is flushed all the while. So its wall time is a floor for any
tool that lets botocore resolve its configuration, and syncs.
"""

import gc
import os
import sys
import threading

gc.disable()
import botocore.session  # noqa: E402

dest, count, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
botocore.session.get_session().create_client("s3")
block, written = os.urandom(2**20), threading.Event()


def keep_syncing() -> None:
    while not written.wait(0.01):
        os.sync()


threading.Thread(target=keep_syncing, daemon=True).start()
for number in range(count):
    with open(f"{dest}/{number}", "wb", buffering=0) as file:
        for offset in range(0, size, len(block)):
            file.write(block[: size - offset])
written.set()
os.sync()
os._exit(0)
