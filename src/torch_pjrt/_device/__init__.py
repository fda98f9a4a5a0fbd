"""What torch sees of the device. Importing the package only runs `install`; JAX waits for first use."""
