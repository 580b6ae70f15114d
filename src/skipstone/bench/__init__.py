"""The measurements behind `skipstone bench`. Each returns plain data, which `tables` can draw."""
