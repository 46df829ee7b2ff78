"""Azure Blob Storage and Azure Files."""
