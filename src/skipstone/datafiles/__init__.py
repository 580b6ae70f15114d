"""Reading users' data files as people save them, for every command that takes one."""
