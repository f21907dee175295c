"""The operators' web console: pages rendered on the server from `AdminService`'s results."""
