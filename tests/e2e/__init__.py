"""The command as a pod runs it, against MinIO and web servers, through the fault proxy."""
