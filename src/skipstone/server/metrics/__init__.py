"""The metrics of `/metrics`: counted as replies pass, and written out when they are asked for."""
