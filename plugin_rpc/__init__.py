"""A go-plugin message broker for a Scion Hub: net/rpc and gRPC behind one interface."""
