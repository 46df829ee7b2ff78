"""`kserve_entrypoint.py SRC DEST` calls kserve-storage as KServe's image does."""

import os
import sys

from kserve_storage import Storage, configure_logging

# It has no setting for Azure's endpoint, so this is the one change to it.
if service := os.environ.get("AZURE_SERVICE_URL"):
    parse, key = Storage._parse_azure_uri, os.environ["AZURE_STORAGE_ACCESS_KEY"]
    account = {"account_name": service.rpartition("/")[2], "account_key": key}
    Storage._parse_azure_uri = staticmethod(lambda uri: (parse(uri)[0], service, *parse(uri)[2:]))
    Storage._get_azure_storage_access_key = staticmethod(lambda: account)

if __name__ == "__main__":
    configure_logging()
    Storage.download(*sys.argv[1:])
