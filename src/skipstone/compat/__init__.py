"""Other projects' names for what Skipstone does. The core never imports them."""
