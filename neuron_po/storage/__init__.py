"""Moving files to and from S3, the Hub and shared folders."""
