# `make test-interop` runs these, since they need environments that `make test` does not install.
collect_ignore = ["coding_agents", "frameworks"]
