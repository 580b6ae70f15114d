"""Hidden states: as arrays, and as the files that drafter trainers read."""
