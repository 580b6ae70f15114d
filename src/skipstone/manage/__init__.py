"""The models on this machine: what each takes, whether it runs, and removing what Skipstone put."""
