"""What translation keeps in the compile cache, so that a restart need not find it out again."""
