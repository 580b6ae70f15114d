"""Vision towers: one file for each family, from a tile's patches to its tokens' rows."""
