"""Bootstrap YAML and the admin overlay, merged into one frozen snapshot."""
