"""From an architecture's equations to the ops that a back end runs."""
