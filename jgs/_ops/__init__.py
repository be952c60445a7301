"""The public functions: they check arguments, flatten shapes and choose types, once for all back ends."""
