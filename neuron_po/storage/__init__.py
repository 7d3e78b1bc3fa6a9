"""S3 and Hub transport."""
