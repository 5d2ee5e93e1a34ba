"""What PyTorch programs use besides the backend, which needs no import."""

from .._autoload import register

# PyTorch has done this already, unless its autoloading is turned off.
register()
