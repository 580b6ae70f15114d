"""HTTP plumbing that every protocol shares: guards, bodies, errors and connections."""
