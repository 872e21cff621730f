"""The store that is a prefix in a bucket: S3, Google Cloud Storage or Azure Blob Storage."""
