"""The prefix cache's copy on disk, which outlives a process and which processes can share."""
