"""Groups of flags that several commands share, and the settings that they become."""
