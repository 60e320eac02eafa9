"""What every operation shares: the extension, devices, the compiler and its cache."""
