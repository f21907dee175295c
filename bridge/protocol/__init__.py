"""The A2A model, its errors, dialects and cards. No I/O."""
